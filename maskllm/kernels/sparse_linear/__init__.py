"""The product of activations and a packed 2:4 weight, on sparse tensor cores or in plain PyTorch."""

from maskllm.kernels.sparse_linear.linear import arrange, kernel_name, sparse_linear, stored, warm_up

__all__ = ["arrange", "kernel_name", "sparse_linear", "stored", "warm_up"]
