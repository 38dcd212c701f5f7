"""Packed models: 2:4 layers stored as their kept values and 2-bit places."""

from maskllm.packed.layer import SparseLinear
from maskllm.packed.quantizer import unpack_model
from maskllm.packed.spec import format_name, is_packed

__all__ = ["SparseLinear", "format_name", "is_packed", "unpack_model"]
