"""Mask learning: a stock model whose weights hold W * mask, and an optimizer that owns the mask."""

from maskllm.learning.events import Event, ProgressDisplay
from maskllm.learning.loop import Interrupted, check_prior, learn
from maskllm.learning.plan import check_run, checkpoint_bytes, learned_pattern
from maskllm.learning.result import Learned

__all__ = [
    "Event",
    "Interrupted",
    "Learned",
    "ProgressDisplay",
    "check_prior",
    "check_run",
    "checkpoint_bytes",
    "learn",
    "learned_pattern",
]
