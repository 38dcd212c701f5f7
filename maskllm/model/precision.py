"""Computing in another number format than the one that a model is stored in."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn


def is_slow(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether this is a CPU that only emulates this 16-bit type, at many times the cost of float32."""
    if device.type != "cpu" or dtype not in (torch.bfloat16, torch.float16):
        return False
    return dtype == torch.float16 or not torch.cpu._is_avx512_bf16_supported()


def fast_dtype(model: Any) -> AbstractContextManager[None]:
    """Compute in float32 where the model's own type is slow."""
    if not is_slow(dtype := model.dtype, model.device) or getattr(model.config, "quantization_config", None):
        return nullcontext()
    return converted(model, lambda data: data.float() if data.dtype == dtype else data)


@contextmanager
def converted(
    module: nn.Module, convert: Callable[[Tensor], Tensor], but: Sequence[nn.Module] = ()
) -> Iterator[None]:
    """Let `module` work on converted tensors for a while. Afterwards it holds its own again."""
    spared = {id(tensor) for part in but for tensor in (*part.parameters(), *part.buffers())}
    originals = [(x, x.data) for x in (*module.parameters(), *module.buffers()) if id(x) not in spared]
    try:
        for tensor, data in originals:
            tensor.data = convert(data)
        yield
    finally:
        for tensor, data in originals:
            tensor.data = data
