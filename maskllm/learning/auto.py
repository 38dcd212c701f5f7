"""What `--recipe auto` means for a model that may be too large for its GPUs."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from maskllm.config.learn import LearnOptions
from maskllm.learning.costs import GIB
from maskllm.learning.plan import DoesNotFit, check_run
from maskllm.learning.remedies import by_blocks

L = TypeVar("L", bound=LearnOptions)
log = logging.getLogger(__name__)

SMALLEST_GPU = 4 * GIB
BY_BLOCKS = "The whole model cannot be learned on these GPUs, so --recipe auto takes blockwise."


def fitting_recipe(config: Any, options: L, seq_len: int, gpu_bytes: Callable[[], float | None]) -> L:
    """For a user who named no recipe. `gpu_bytes` may wait for a GPU, so a tiny model does not ask."""

    def fits(size: float | None) -> bool:
        try:
            return bool(check_run(config, replace(options, micro_batch=None, recompute=None), seq_len, size))
        except DoesNotFit:
            return False

    if not (blockwise := by_blocks(options)) or fits(SMALLEST_GPU) or fits(gpu_bytes()):
        return options
    log.info(BY_BLOCKS)
    return blockwise
