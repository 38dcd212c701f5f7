"""GPU kernels, each beside a plain PyTorch reference."""

from maskllm.kernels.sparse_linear import kernel_name

__all__ = ["kernel_name"]
