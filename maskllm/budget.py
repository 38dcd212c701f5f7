"""`--sparsity` under an N:M pattern: the layers that suffer most stay dense, as far as the budget allows."""

import logging
from collections import defaultdict
from typing import Any

import torch

from maskllm import oneshot
from maskllm.config.prune import PruneOptions
from maskllm.data import Splits
from maskllm.errors import UserError
from maskllm.layers import Selection, prunable_layers
from maskllm.packed.spec import fused_set
from maskllm.patterns import parse_pattern
from maskllm.sensitivity import Cost, layer_costs

log = logging.getLogger(__name__)

REASON = "costliest to prune, and not needed for --sparsity"


def windows_needed(model: Any, options: PruneOptions, has_text: bool, text_flags: str) -> int:
    """How much text `prune` reads. It makes the refusals that need no weights, so a meta model will do."""
    measured = spare_weights(model, oneshot.check(model, options), options) > 0
    calibrated = oneshot.needs_data(options.method)
    if calibrated and not has_text:
        raise UserError(f"{options.method} calibrates on text. Give {text_flags}, or use magnitude pruning.")
    if measured and not has_text:
        raise UserError(f"--sparsity measures on text which layers to leave dense. Give {text_flags}.")
    return calibrated * options.calibration_samples + measured * options.score_windows


def prune(
    model: Any, splits: Splits | None, options: PruneOptions, device: torch.device, dtype: torch.dtype | None
) -> oneshot.Pruned:
    """`oneshot.prune`, on the layers that the budget needs. `splits` may be None where no text is needed."""
    selection = oneshot.check(model, options)
    if splits is None:
        return oneshot.prune(model, None, options, device, dtype, selection)
    selection = within_budget(model, selection, splits, options, device)
    return oneshot.prune(model, splits.train, options, device, dtype, selection)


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
