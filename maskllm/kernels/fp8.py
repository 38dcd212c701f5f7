"""Kept values in 8 bits: e4m3 numbers, held as uint8 so that no cast touches them, and a scale for each row.

Scales are powers of two, which costs a floating-point format nothing. Their range is such that every
weight is exact in bf16 and in fp16, so the kernels and the plain path multiply by the very same numbers.
"""

import torch
from torch import Tensor

_LARGEST = 448.0
_EXPONENTS = -15, 7


def row_scales(values: Tensor) -> Tensor:
    """The smallest scale at which each row fits, in the dtype of `values`."""
    exponents = (values.abs().amax(1).double() / _LARGEST).log2().ceil().clamp(*_EXPONENTS)
    return exponents.exp2().to(values.dtype)


def valid_scales(scale: Tensor) -> bool:
    mantissa, exponent = scale.float().frexp()
    return bool(((mantissa == 0.5) & (exponent - 1 == (exponent - 1).clamp(*_EXPONENTS))).all())


def to_fp8(values: Tensor, scale: Tensor) -> Tensor:
    scaled = (values.float() / scale[:, None]).clamp(-_LARGEST, _LARGEST)
    return scaled.to(torch.float8_e4m3fn).view(torch.uint8)


def from_fp8(values: Tensor, scale: Tensor) -> Tensor:
    return values.view(torch.float8_e4m3fn).to(scale.dtype) * scale[:, None]
