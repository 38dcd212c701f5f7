"""The defaults that depend on the model: its recipe, if it is too large for its GPUs, and what is pruned."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from maskllm.config.learn import LearnOptions
from maskllm.config.prune import METHODS
from maskllm.learning.costs import GIB
from maskllm.learning.plan import DoesNotFit, check_run, learnable
from maskllm.learning.remedies import by_blocks
from maskllm.model.layer_names import matches

L = TypeVar("L", bound=LearnOptions)
Tell = Callable[[str], None]
log = logging.getLogger(__name__)

SMALLEST_GPU = 4 * GIB
EXPERTS, MOSTLY_EXPERTS = ("experts",), 0.9  # of the weights that could be pruned


def experts_alone(model: Any, options: L, tell: Tell = log.info) -> L:
    """For a new run that names no layers. Beside experts, attention costs much quality for little speed."""
    if options.prune_only or options.sparsity or options.prior not in METHODS:
        return options
    sizes = [(layer.name, layer.weight.numel()) for layer in learnable(model, options).pruned]
    share = sum(size for name, size in sizes if matches(*EXPERTS, name)) / sum(size for _, size in sizes)
    if not MOSTLY_EXPERTS <= share < 1:
        return options
    tell(
        "Only the experts are pruned, as they hold nearly all weights. --prune-only '*' prunes the rest too."
    )
    return replace(options, prune_only=EXPERTS)


def fitting_recipe(
    config: Any,
    options: L,
    seq_len: int,
    gpu_bytes: Callable[[], float | None],
    tell: Tell = log.info,
    packed: bool | None = None,
) -> L:
    """For a user who named no recipe. `gpu_bytes` may wait for a GPU, so a tiny model does not ask."""

    def fits(size: float | None) -> bool:
        try:
            free = replace(options, micro_batch=None, recompute=None)
            return bool(check_run(config, free, seq_len, size, packed))
        except DoesNotFit:
            return False

    if not (blockwise := by_blocks(options)) or fits(SMALLEST_GPU) or fits(gpu_bytes()):
        return options
    tell("The whole model cannot be learned on these GPUs, so --recipe auto takes blockwise.")
    return blockwise
