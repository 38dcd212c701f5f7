"""Packed models: 2:4 layers stored as their kept values and 2-bit places."""

from maskllm.kernels.packing import pack, unpack
from maskllm.packed.convert import pack_model, unpack_model
from maskllm.packed.layer import SparseLinear
from maskllm.packed.spec import is_fp8, is_packed

__all__ = ["SparseLinear", "is_fp8", "is_packed", "pack", "pack_model", "unpack", "unpack_model"]
