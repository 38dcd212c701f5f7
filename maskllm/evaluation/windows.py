"""How a stream of tokens is cut into windows for scoring. The server cuts by the same rule."""

from typing import NamedTuple

from maskllm.errors import UserError


class Window(NamedTuple):
    """The model reads `ids[start:end]`, and `ids[first:end]` are scored."""

    start: int
    end: int
    first: int


def window_stride(window: int, stride: int | None = None) -> int:
    """The step between windows. Neighbours share a token at least, as a window's first has no context."""
    if window < 2:
        raise UserError(f"A window of {window} token leaves nothing to score. Use 2 or more.")
    if stride is not None and not 1 <= stride <= window:
        raise UserError(f"A stride of {stride} does not fit a window of {window}. Use 1 to {window}.")
    return min(stride or window, window - 1)


def sliding_windows(n_tokens: int, window: int, stride: int | None = None) -> list[Window]:
    """Windows of at most `window` tokens that score every token but the first exactly once, tail included."""
    step = window_stride(window, stride)
    windows, start, first = [], 0, 1
    while first < n_tokens:
        end = min(start + window, n_tokens)
        windows.append(Window(start, end, first))
        start, first = start + step, end
    return windows
