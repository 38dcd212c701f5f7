"""Writing a masked model as a folder that other programs load."""

from maskllm.exports.convert import Exported, export, export_loaded
from maskllm.exports.write import export_model, verify_weights

__all__ = ["Exported", "export", "export_loaded", "export_model", "verify_weights"]
