"""`--sparsity` under an N:M pattern: the layers that suffer most stay dense, as far as the budget allows."""

import logging
from collections import defaultdict
from typing import Any

import torch

from maskllm.config.prune import PruneOptions
from maskllm.data import Splits
from maskllm.errors import UserError
from maskllm.model.layers import Selection, prunable_layers
from maskllm.model.patterns import parse_pattern
from maskllm.oneshot.sensitivity import Cost, layer_costs
from maskllm.packed.spec import fused_set

log = logging.getLogger(__name__)

REASON = "costliest to prune, and not needed for --sparsity"


def spare_weights(model: Any, selection: Selection, options: PruneOptions) -> int:
    """How many weights of the selected layers may stay dense. It reads shapes alone."""
    pattern = parse_pattern(options.pattern)
    if pattern is None or options.sparsity is None:
        return 0
    total = sum(layer.weight.numel() for layer in prunable_layers(model))
    selected = sum(layer.weight.numel() for layer in selection.pruned)
    removed = 1 - pattern.kept / pattern.group
    needed = max(round(options.sparsity * total / removed), 1)
    if needed > selected:
        fix = "keep fewer layers dense" if options.sparsity <= removed else "use a sparser --pattern"
        raise UserError(
            f"{pattern} on these layers removes {removed * selected / total:.1%} of the weights at most. "
            f"Lower --sparsity, or {fix}."
        )
    return selected - needed


def within_budget(
    model: Any, selection: Selection, splits: Splits, options: PruneOptions, device: torch.device
) -> Selection:
    """`selection`, less the layers that `--sparsity` can do without. The model is left as it was found."""
    spare = spare_weights(model, selection, options)
    if not spare:
        return selection
    log.info("Measuring which layers should stay dense for a sparsity of %g.", options.sparsity)
    _, costs, _ = layer_costs(model, selection.pruned, splits, options, device)
    return selection.only({cost.layer for cost in costs} - costliest(costs, spare), REASON)


def costliest(costs: list[Cost], weights: int) -> set[str]:
    """The layers that cost most for their size, and together have no more than so many weights."""
    # One dense member would make all of a fused set run at dense speed, so a set is decided as one.
    sets = defaultdict(list)
    for cost in costs:
        sets[fused_set(cost.layer)].append(cost)

    def size(members: list[Cost]) -> int:
        return sum(cost.weights for cost in members)

    chosen: set[str] = set()
    for members in sorted(sets.values(), key=lambda x: -sum(cost.increase for cost in x) / size(x)):
        if size(members) <= weights:
            weights -= size(members)
            chosen |= {cost.layer for cost in members}
    return chosen
