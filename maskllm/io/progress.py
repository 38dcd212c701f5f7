"""Showing progress, in a way that suits both a terminal and a log file."""

import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any, TypeVar

import wrapt
from tqdm import tqdm

T = TypeVar("T")

LONGEST_SILENCE = 7  # seconds


def progress_bar(items: Iterable[T] | None = None, **settings: Any) -> "tqdm[T]":
    """A tqdm bar on stderr. Short work shows none, and a log file gets a line every few seconds."""
    interval = 0.2 if sys.stderr.isatty() else 4.5
    defaults = {"file": sys.stderr, "mininterval": interval, "delay": 1.0, "dynamic_ncols": True}
    bar: tqdm[T] = tqdm(items, **(defaults | settings))  # type: ignore[arg-type]
    return bar


@contextmanager
def never_silent() -> Iterator[None]:
    """Say that the work goes on whenever stderr has been quiet for a while, as it is during a compilation."""
    began, done, stream = time.monotonic(), threading.Event(), _Watched(sys.stderr)

    def remind() -> None:
        while not done.wait(0.5):
            if (now := time.monotonic()) - stream._self_written > LONGEST_SILENCE:
                print(
                    f"{stream._self_line_end}Still working, {now - began:.0f} s in.", file=stream, flush=True
                )

    threading.Thread(target=remind, daemon=True).start()
    try:
        with redirect_stderr(stream):
            yield
    finally:
        done.set()


class _Watched(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._self_written, self._self_line_end = time.monotonic(), ""

    def write(self, text: str) -> Any:
        if text.startswith("\r") and not self.isatty():  # a log viewer shows a bar only once its line ends
            text = f"{text.strip()}\n"
        self._self_written, self._self_line_end = time.monotonic(), "" if text.endswith("\n") else "\n"
        return self.__wrapped__.write(text)
