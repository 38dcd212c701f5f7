"""Rounds activations to FP8, or copies them to their experts' runs, or both, in one kernel.

The reference for the rounding is `weight_format.fp8_activations`. All functions take a matrix whose rows
start on 16 bytes, on the current device, and give one, with its scales if it is in FP8.
"""

from functools import cache

import torch
from torch import Tensor

from maskllm.kernels.sparse_linear import driver
from maskllm.kernels.sparse_linear.compiler import architecture, compile_kernel, kernel_source
from maskllm.kernels.sparse_linear.tiles import Encoding, ceil_div

SPARE_ROWS = 32  # the products read whole chunks, and reading past the end of x is slow


def rounded_activations(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.new_empty(len(x), 1, dtype=torch.float32)
    return _prepared(x, len(x), scales, None), scales


def gathered_activations(x: Tensor, rows: Tensor, fp8: bool) -> tuple[Tensor, Tensor | None]:
    """Copy each token to its `rows`, from `route`. Rows that none is copied to hold anything."""
    count = rows.numel() + SPARE_ROWS
    scales = x.new_empty(count, 1, dtype=torch.float32) if fp8 else None
    return _prepared(x, count, scales, rows), scales


def activations_source(inputs: int, dtype: torch.dtype, fp8: bool = True, grouped: bool = False) -> str:
    threads, settings = _threads(inputs), Encoding(fp8_x=fp8, grouped=grouped)._asdict()
    return kernel_source(
        ["activations.cu"], dtype, threads=threads, pieces=ceil_div(inputs, 8 * threads), **settings
    )


def _prepared(x: Tensor, count: int, scales: Tensor | None, rows: Tensor | None) -> Tensor:
    (tokens, inputs), device, fp8 = x.shape, x.get_device(), scales is not None
    to = x.new_empty(count, inputs + -inputs % 16, dtype=torch.float8_e4m3fn if fp8 else x.dtype)
    if tokens:
        driver.bind_context(device)
        sizes = [x.stride(0), to.stride(0) * to.itemsize, inputs, 1 if rows is None else rows.shape[1]]
        _load(inputs, x.dtype, fp8, rows is not None, device).launch(tokens, [], [x, to, scales, rows], sizes)
    return to[:, :inputs]


def _threads(inputs: int) -> int:
    """Narrow rows get small blocks, so that more of them are read at once."""
    return 64 if inputs <= 1024 else 256 if inputs <= 8192 else 512 if inputs <= 32768 else 1024


@cache
def _load(inputs: int, dtype: torch.dtype, fp8: bool, grouped: bool, device: int) -> driver.Kernel:
    code = compile_kernel(activations_source(inputs, dtype, fp8, grouped), architecture(device))
    return driver.Kernel(code, "sparse_activations", _threads(inputs), 128, 1)
