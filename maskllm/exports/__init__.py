"""Writing a masked model as a folder that other programs load."""

from maskllm.exports.convert import Exported, export
from maskllm.exports.write import check_output, export_model, verify_weights

__all__ = ["Exported", "check_output", "export", "export_model", "verify_weights"]
