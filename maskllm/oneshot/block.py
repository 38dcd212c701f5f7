"""Pruning the layers of one block, given what they saw of the calibration text."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from maskllm.config.prune import PruneOptions
from maskllm.errors import UserError
from maskllm.model.layers import Layer
from maskllm.model.patterns import Pattern, Target, parse_pattern, top_share
from maskllm.model.replay import Workspace
from maskllm.oneshot.sparsegpt import factorize, sparsegpt
from maskllm.oneshot.statistics import Key, Moments

DEFAULT_SPARSITY = 0.5


@dataclass
class Solution:
    """One layer's result, in the parameter's shape, on the device that computed it."""

    layer: Layer
    keep: Tensor
    weight: Tensor  # pruned and, by SparseGPT, updated
    remarks: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))  # -> experts concerned

    def notes(self) -> list[str]:
        notes = []
        for remark, experts in self.remarks.items():
            which = f" (experts {', '.join(map(str, sorted(experts)))})" if self.weight.ndim == 3 else ""
            notes.append(f"{self.layer.name}{which}: {remark}.")
        return notes


def solve_block(
    layers: list[Layer], moments: dict[Key, Moments], options: PruneOptions, workspace: Workspace
) -> list[Solution]:
    solutions = [Solution(x, torch.empty_like(x.weight, dtype=torch.bool), x.weight.clone()) for x in layers]
    readers: dict[Moments | None, list[tuple[Solution, int]]] = defaultdict(list)
    for solution in solutions:
        workspace.require_finite(solution.layer.name, solution.weight)
        for expert in range(len(solution.layer.matrices(solution.weight))):
            readers[moments.get((solution.layer.name, expert))].append((solution, expert))
    for seen, matrices in readers.items():
        if seen:
            workspace.require_finite(f"The input of {matrices[0][0].layer.name}", seen.sums)
        _solve_matrices(matrices, seen if seen and seen.diagonal().any() else None, options)
    for solution in solutions if options.update_weights else []:
        if not solution.weight.to(workspace.stored).isfinite().all():
            raise UserError(
                f"The update of {solution.layer.name} overflows {workspace.stored}. Raise --damping, or drop "
                "--update-weights."
            )
    return solutions


def _solve_matrices(
    matrices: list[tuple[Solution, int]], seen: Moments | None, options: PruneOptions
) -> None:
    """Prune matrices that have one input, and so one factorization, by the best method that `seen` allows."""
    target: Target = parse_pattern(options.pattern) or options.sparsity or DEFAULT_SPARSITY
    factor = remark = None
    if seen and options.method == "sparsegpt":
        factor = factorize(seen.hessian(), options.damping)
        if not factor:
            remark = "no damping made the Hessian usable, so pruned by Wanda"
        elif factor.damping != options.damping:
            remark = f"the Hessian needed a damping of {factor.damping:g}"
    elif not seen and options.method != "magnitude":
        remark = "saw no token, so pruned by magnitude"

    for solution, expert in matrices:
        stored = solution.layer.matrices(solution.weight)[expert]
        weight = stored.float().contiguous()
        keep = sparsegpt(weight, factor, target) if factor else _largest(weight, seen, target)
        stored.copy_(weight.masked_fill(~keep, 0))
        solution.layer.matrices(solution.keep)[expert].copy_(keep)
        if remark:
            solution.remarks[remark].append(expert)


def _largest(weight: Tensor, seen: Moments | None, target: Target) -> Tensor:
    """Wanda (Sun et al., 2023) ranks each row by |weight| x input norm. Magnitude ranks the whole matrix."""
    # The floor lets a weight on a silent input still beat a weight that is zero.
    scores = weight.abs() * seen.diagonal().sqrt().clamp(min=1e-12) if seen else weight.abs().flatten()
    return (target.top(scores) if isinstance(target, Pattern) else top_share(scores, target)).view_as(weight)
