"""Learn an N:M sparsity mask for a Hugging Face language model. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

import wrapt

from maskllm.errors import UserError

if TYPE_CHECKING:
    from maskllm.api import evaluate, export, keep_sparse, learn, load_mask, prune, run
    from maskllm.evaluation.score import Score
    from maskllm.masks import Mask
    from maskllm.report.run import RunReport

__version__ = "0.1.0"
__all__ = [
    "Mask",
    "RunReport",
    "Score",
    "UserError",
    "evaluate",
    "export",
    "keep_sparse",
    "learn",
    "load_mask",
    "prune",
    "run",
]


def __getattr__(name: str) -> Any:
    # On first use, since importing torch takes seconds and `maskllm --help` must not.
    if name in __all__:
        return getattr(importlib.import_module("maskllm.api"), name)
    raise AttributeError(f"module 'maskllm' has no attribute {name!r}")


# Lets `from_pretrained` load packed exports, without making `import maskllm` wait for transformers.
wrapt.register_post_import_hook(
    lambda _: importlib.import_module("maskllm.packed.quantizer"), "transformers.quantizers.auto"
)
