"""Products of activations and packed 2:4 weights, on sparse tensor cores or in plain PyTorch."""

from maskllm.kernels.sparse_linear.experts import sparse_experts, warm_up_experts
from maskllm.kernels.sparse_linear.linear import arrange, kernel_name, sparse_linear, stored, warm_up
from maskllm.kernels.sparse_linear.stacks import PackedExperts, arrange_experts, pack_experts, stored_experts

__all__ = [
    "PackedExperts",
    "arrange",
    "arrange_experts",
    "kernel_name",
    "pack_experts",
    "sparse_experts",
    "sparse_linear",
    "stored",
    "stored_experts",
    "warm_up",
    "warm_up_experts",
]
