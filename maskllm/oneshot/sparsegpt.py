"""SparseGPT (Frantar and Alistarh, 2023): prune column by column, and let later columns absorb the error."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from maskllm.model.patterns import Pattern, Target, top_share

COLUMNS = 128  # a block of columns; its errors reach the columns after it in one matrix product
DAMPING_STEPS = (0.01, 0.1, 1.0, 10.0)
SMALLEST_PIVOT = 1e-4  # of the mean diagonal. Below it, float32 has factored its own rounding errors.

Sweep = Callable[[Tensor, Tensor, Tensor, Tensor, Pattern | None], None]


@dataclass(frozen=True)
class Factor:
    """What the solver needs of U, the upper Cholesky factor of the inverse Hessian."""

    spread: Tensor  # U[i, j] / U[i, i] for j > i, else 0: removing w from column i takes w x this from j
    importance: Tensor  # 1 / U[i, i]: removing w from column i costs (w x this)^2
    damping: float


def factorize(hessian: Tensor, damping: float) -> Factor | None:
    """Raise the damping, a few times at most, until the Hessian factors. None if it never does."""
    # With H = R R^T and R upper triangular, U is the inverse of R; and R is the Cholesky factor of H with
    # both axes reversed. That is one factorization, where going by way of the inverse of H takes two.
    reversed_hessian = hessian.flip(0, 1).div_(hessian.diagonal().mean())
    del hessian  # each of these matrices takes 3 GiB in a 70B model, so none outlives its use
    diagonal = reversed_hessian.diagonal().clone()
    for attempt in (damping, *(step for step in DAMPING_STEPS if step > damping)):
        reversed_hessian.diagonal().copy_(diagonal + attempt)
        lower, failed = torch.linalg.cholesky_ex(reversed_hessian)
        if not failed and lower.diagonal().min().square() >= SMALLEST_PIVOT:
            del reversed_hessian
            root = lower.flip(0, 1)
            del lower
            importance = root.diagonal().clone()
            spread = torch.linalg.solve_triangular(root, importance.diag(), upper=True, left=False)
            del root
            return Factor(spread.contiguous().triu_(1), importance, attempt)
    return None


def sparsegpt(weight: Tensor, factor: Factor, target: Target, sweep: Sweep | None = None) -> Tensor:
    """Prune and update a contiguous float32 [out, in] weight in place. Returns what was kept."""
    sweep = sweep or _fastest_sweep(weight.device)
    pattern = target if isinstance(target, Pattern) else None
    width = COLUMNS // pattern.group * pattern.group if pattern else COLUMNS
    keep = torch.empty_like(weight, dtype=torch.bool)
    for start in range(0, weight.shape[1], width):
        now, later = slice(start, start + width), slice(start + width, None)
        block, importance = weight[:, now], factor.importance[now]
        if not isinstance(target, Pattern):
            keep[:, now] = top_share((block.abs() * importance).flatten(), target).view(block.shape)
        sweep(block, keep[:, now], factor.spread[now, now], importance, pattern)
        if start + width < weight.shape[1]:
            weight[:, later].addmm_(block.masked_fill(keep[:, now], 0), factor.spread[now, later], alpha=-1)
    weight.masked_fill_(~keep, 0)
    return keep


def sweep_columns(
    weight: Tensor, keep: Tensor, spread: Tensor, importance: Tensor, pattern: Pattern | None
) -> None:
    """One block of columns, left to right, in place: the PyTorch reference of the kernel.

    With a pattern, `keep` is chosen group by group on the way; without, it is given. A pruned weight is left
    at the value that it had when its turn came, which is its error.
    """
    columns = weight.T.contiguous()  # so that each step reads and writes whole rows
    step = pattern.group if pattern else 4
    for start in range(0, len(columns), step):
        now, later = slice(start, start + step), slice(start + step, None)
        group = columns[now]
        if pattern:
            keep[:, now] = pattern.top((group.abs() * importance[now, None]).T)
        pruned = (~keep[:, now].T).to(columns.dtype)
        for i in range(len(group) - 1):
            group.addr_(spread[start + i, now], group[i] * pruned[i], alpha=-1)
        columns[later].addmm_(spread[now, later].T, group * pruned, alpha=-1)
    weight.copy_(columns.T)


def _fastest_sweep(device: torch.device) -> Sweep:
    if device.type != "cuda":
        return sweep_columns
    from maskllm.oneshot import sweep_kernel

    return sweep_kernel.sweep_columns
