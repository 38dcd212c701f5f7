"""Attention to a cache of a fixed size: `fused` for one new token on a GPU, and otherwise `reference`."""

from importlib import import_module

from torch import Tensor


def attend(query: Tensor, keys: Tensor, values: Tensor, seen: Tensor, scale: float) -> Tensor:
    name = "fused" if query.is_cuda and query.shape[2] == 1 else "reference"
    mixed: Tensor = import_module(f"{__name__}.{name}").attend(query, keys, values, seen, scale)
    return mixed
