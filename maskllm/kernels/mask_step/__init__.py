"""The passes of a mask-learning step: `sample`, `pull_back`, `update`, and `update_weights` if they train.

`fused` has them as Triton kernels, and `reference` in plain PyTorch. Both draw the same noise.
"""

import importlib
import importlib.util
from types import ModuleType

import torch

from maskllm.model.patterns import Pattern


def kernels_for(device: torch.device, pattern: Pattern) -> ModuleType:
    fused = device.type == "cuda" and pattern == Pattern(2, 4) and importlib.util.find_spec("triton")
    return importlib.import_module(f"{__name__}.{'fused' if fused else 'reference'}")
