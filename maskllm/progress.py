"""Progress bars that suit both a terminal and a log file."""

import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")


def progress_bar(items: Iterable[T] | None = None, **settings: Any) -> "tqdm[T]":
    """A tqdm bar on stderr. Short work shows none, and a log file gets a line every 15 seconds."""
    interval = 0.2 if sys.stderr.isatty() else 15.0
    defaults = {"file": sys.stderr, "mininterval": interval, "delay": 1.0, "dynamic_ncols": True}
    bar: tqdm[T] = tqdm(items, **(defaults | settings))  # type: ignore[arg-type]
    return bar
