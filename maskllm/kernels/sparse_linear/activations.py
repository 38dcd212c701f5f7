"""Rounds activations to FP8 in one kernel. Its reference is `weight_format.fp8_activations`."""

from functools import cache

import torch
from torch import Tensor

from maskllm.kernels.sparse_linear import driver
from maskllm.kernels.sparse_linear.compiler import compile_kernel, kernel_source
from maskllm.kernels.sparse_linear.tiles import Encoding, ceil_div


def rounded_activations(x: Tensor) -> tuple[Tensor, Tensor]:
    """Takes a matrix whose rows start on 16 bytes, on the current device, and gives one, with its scales."""
    (tokens, inputs), device = x.shape, x.get_device()
    codes = x.new_empty(tokens, inputs + -inputs % 16, dtype=torch.float8_e4m3fn)[:, :inputs]
    scales = x.new_empty(tokens, 1, dtype=torch.float32)
    if tokens:
        driver.bind_context(device)
        sizes = [x.stride(0), codes.stride(0), inputs]
        _load(inputs, x.dtype, device).launch(tokens, [], [x, codes, scales], sizes)
    return codes, scales


def activations_source(inputs: int, dtype: torch.dtype) -> str:
    threads = _threads(inputs)
    settings = Encoding(8, fp8_x=True)._asdict() | {
        "threads": threads,
        "pieces": ceil_div(inputs, 8 * threads),
    }
    return kernel_source(["activations.cu"], dtype, **settings)


def _threads(inputs: int) -> int:
    return 256 if inputs <= 8192 else 512 if inputs <= 32768 else 1024


@cache
def _load(inputs: int, dtype: torch.dtype, device: int) -> driver.Kernel:
    code = compile_kernel(activations_source(inputs, dtype), "sm_90")
    return driver.Kernel(code, "sparse_activations", _threads(inputs), 128, 1)
