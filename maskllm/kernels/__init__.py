"""GPU kernels, each beside a plain PyTorch twin."""

from maskllm.kernels.linear import arrange, kernel_name, sparse_linear, stored, warm_up

__all__ = ["arrange", "kernel_name", "sparse_linear", "stored", "warm_up"]
