"""Changing one attribute of a module or a tensor for a while."""

from collections.abc import Iterator
from contextlib import contextmanager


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
