"""Sorts tokens by expert, and adds up the experts' outputs, with nothing read back from the GPU."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from maskllm.kernels.sparse_linear import driver
from maskllm.kernels.sparse_linear.compiler import architecture, compile_kernel, kernel_source
from maskllm.kernels.sparse_linear.tiles import Encoding, ceil_div

MOST_EXPERTS = 1024  # as in common.cuh
MOST_PAIRS = 1 << 17  # of a token and an expert, at a time; this bounds the memory between the kernels
_SUM_THREADS = 128


class Routes(NamedTuple):
    rows: Tensor  # [tokens, k]: each pair's row among the runs, or -1
    runs: Tensor  # a word for each busy expert (see common.cuh), and then zeros


def route(topk_ids: Tensor, experts: int, expert_map: Tensor | None = None) -> Routes:
    """Only `gathered_activations` may come between this and the products: it waits for it on their behalf."""
    ids, pairs = topk_ids.int().contiguous(), topk_ids.numel()
    known = 0
    if expert_map is not None:
        expert_map, known = expert_map.to(ids).contiguous(), len(expert_map)
    routes = Routes(torch.empty_like(ids), ids.new_empty(min(experts, pairs)))
    kernel = _load("sparse_route", MOST_EXPERTS, torch.bfloat16, ids.get_device())
    kernel.launch(1, [], [ids, expert_map, *routes], [pairs, known, experts, len(routes.runs)])
    return routes


def weighted_sum(y: Tensor, rows: Tensor, weights: Tensor, total: Tensor) -> None:
    """Write each token's weighted rows of y into `total`. All are contiguous, and the weights are float32."""
    (tokens, k), pieces = rows.shape, y.shape[1] // 8
    kernel = _load("sparse_sum", _SUM_THREADS, y.dtype, y.get_device())
    kernel.launch(ceil_div(tokens * pieces, _SUM_THREADS), [], [y, total, rows, weights], [tokens, pieces, k])


def routing_source(dtype: torch.dtype) -> str:
    return kernel_source(["routing.cu"], dtype, threads=_SUM_THREADS, **Encoding()._asdict())


@cache
def _load(name: str, threads: int, dtype: torch.dtype, device: int) -> driver.Kernel:
    code = compile_kernel(routing_source(dtype), architecture(device))
    return driver.Kernel(code, name, threads, 4 * (MOST_EXPERTS + 32) * (name == "sparse_route"), 1)
