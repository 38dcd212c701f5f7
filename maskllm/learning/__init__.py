"""Mask learning: a stock model whose weights hold W * mask, and an optimizer that owns the mask."""

from maskllm.learning.checkpoints import as_begun
from maskllm.learning.events import Event, ProgressDisplay
from maskllm.learning.loop import Interrupted, learn
from maskllm.learning.plan import check_run, checkpoint_bytes
from maskllm.learning.prior import Prior, apply_with_weights, make_prior
from maskllm.learning.result import Learned

__all__ = [
    "Event",
    "Interrupted",
    "Learned",
    "Prior",
    "ProgressDisplay",
    "apply_with_weights",
    "as_begun",
    "check_run",
    "checkpoint_bytes",
    "learn",
    "make_prior",
]
