"""The three passes of a mask-learning step: `sample`, `pull_back` and `update`.

`fused` has them as Triton kernels, and `twin` in plain PyTorch. Both draw the same noise.
"""

import importlib
import importlib.util
from typing import Protocol, cast

from maskllm.kernels.mask_step.state import Adam, MaskState, Sampling
from maskllm.patterns import Pattern


class MaskKernels(Protocol):
    NAME: str

    def sample(self, state: MaskState, sampling: Sampling) -> None: ...

    def pull_back(self, state: MaskState, sampling: Sampling, regularizer: float, add: bool) -> None: ...

    def update(self, state: MaskState, adam: Adam) -> None: ...


def kernels_for(state: MaskState) -> MaskKernels:
    fused = state.logits.is_cuda and state.pattern == Pattern(2, 4) and importlib.util.find_spec("triton")
    return cast(MaskKernels, importlib.import_module(f"{__name__}.{'fused' if fused else 'twin'}"))
