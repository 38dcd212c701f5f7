"""Mask learning: a stock model whose weights hold W * mask, and an optimizer that owns the mask."""

from maskllm.learning.identity import as_begun
from maskllm.learning.loop import Interrupted, learn
from maskllm.learning.parallel.engine import import_deepspeed
from maskllm.learning.plan import check_run, checkpoint_bytes
from maskllm.learning.precompile import warm_up
from maskllm.learning.prior import Prior, make_prior, usable_loss
from maskllm.learning.recipes import for_a_task
from maskllm.learning.record.checkpoints import stored_identity
from maskllm.learning.record.events import Event, ProgressDisplay

__all__ = [
    "Event",
    "Interrupted",
    "Prior",
    "ProgressDisplay",
    "as_begun",
    "check_run",
    "checkpoint_bytes",
    "for_a_task",
    "import_deepspeed",
    "learn",
    "make_prior",
    "stored_identity",
    "usable_loss",
    "warm_up",
]
