"""Changing attributes of a module or a tensor for a while."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def holding(owner: object, name: str, value: object) -> Iterator[None]:
    """`owner` has this attribute in the block, and then what it had before."""
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(before)


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """In evaluation mode, with no gradients, and with no router's loss, which takes only a padding mask."""
    with ExitStack() as stack, torch.no_grad():
        stack.callback(model.train, model.training)
        for config in (model.eval().config, model.config.get_text_config()):
            if getattr(config, "output_router_logits", False):
                stack.enter_context(holding(config, "output_router_logits", False))
        yield
