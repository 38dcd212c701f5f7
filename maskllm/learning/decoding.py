"""Continuing a batch of texts token by token, with a stock model that is being trained."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from maskllm.data import Batch
from maskllm.kernels.cached_attention import attend
from maskllm.learning.speedups import MASKLESS, as_cuda_graph
from maskllm.model.attributes import holding
from maskllm.model.head import Head
from maskllm.model.layers import text_decoder

_CACHING = "maskllm_caching"
_LOOK_EVERY = 8  # tokens; seeing whether all rows have ended waits for the GPU


class _Attention:
    """The model's attention, with a cache of a fixed size. transformers' copies it for each query head."""

    def __init__(self, decoder: Any, length: int) -> None:
        self._decoder, self._length = decoder, length
        self._cache: list[list[Tensor]] = []
        self.is_plain = True

    def hidden(self, ids: Tensor, positions: Tensor, places: Tensor, seen: Tensor) -> Any:
        """`places` [N] are those of `ids` [B, N] in the cache, of which each token has `seen` [B, N, L]."""
        self._places, self._seen, self._calls = places, seen, 0
        return self._decoder(input_ids=ids, position_ids=positions, use_cache=False).last_hidden_state

    def __call__(
        self, _module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **how: Any
    ) -> tuple[Tensor, None]:
        self.is_plain &= attention_mask is None and how.get("position_bias") is None
        rows, shared, _, width = key.shape
        if self._calls == len(self._cache):
            self._cache.append([x.new_zeros(rows, shared, self._length, x.shape[3]) for x in (key, value)])
        pairs = zip(self._cache[self._calls], (key, value), strict=True)
        keys, values = (old.index_copy_(2, self._places, new) for old, new in pairs)
        self._calls += 1
        mixed = attend(query, keys, values, self._seen, how.get("scaling") or width**-0.5)
        return mixed.transpose(1, 2).contiguous(), None


@contextmanager
def _attending(decoder: Any, name: str) -> Iterator[None]:
    before = decoder.config._attn_implementation
    decoder.set_attn_implementation(name)
    try:
        yield
    finally:
        decoder.set_attn_implementation(before)


@contextmanager
def _caching(decoder: Any, length: int) -> Iterator[_Attention]:
    transformers.AttentionInterface.register(_CACHING, attention := _Attention(decoder, length))
    try:
        with _attending(decoder, _CACHING):
            yield attention
    finally:
        vars(attention).clear()  # the registry outlives the batch


def takes_our_cache(decoder: Any, length: int, device: torch.device) -> bool:
    """Whether tokens meet only in plain causal attention, over all of so many positions."""
    config = decoder.config.get_text_config()
    spans = (getattr(config, key, None) or length for key in ("sliding_window", "attention_chunk_size"))
    if config._attn_implementation not in ("sdpa", MASKLESS) or not decoder.is_backend_compatible():
        return False
    if min(spans) < length or "position_ids" not in inspect.signature(decoder.forward).parameters:
        return False
    # If each token attends to itself alone, then neither its neighbour nor its place in the row may matter.
    positions = torch.tensor([[0, 1], [1, 2]], device=device)
    alone = torch.eye(2, 16, dtype=torch.bool, device=device).expand(2, -1, -1)
    faults = TypeError, AttributeError, ValueError, IndexError, RuntimeError  # of a model that needs a mask
    with suppress(*faults), _caching(decoder, 16) as attention:
        hidden = attention.hidden(positions + 3, positions, positions[0], alone)
        return attention.is_plain and torch.allclose(hidden[0, 1], hidden[1, 0], rtol=1e-5, atol=1e-6)
    return False


@cache
def _stream() -> torch.cuda.Stream:
    """One for all of these graphs, and not the training step's: a graph uses its stream's workspace."""
    return torch.cuda.Stream()


def with_our_cache(
    decoder: Any, head: Head, ids: Tensor, count: int, stops: Tensor, prefill: int, graph: bool
) -> Tensor:
    """Up to `count` more tokens for each row of `ids`, which is padded on the left with -1.

    The prompts are read `prefill` tokens at a time.
    """
    (rows, width), padding = ids.shape, (ids < 0).sum(1, keepdim=True)
    slots = torch.arange(width + count + -(width + count) % 16, device=ids.device)
    text = F.pad(ids.clamp(min=0), (0, count))

    def hidden(places: Tensor) -> Any:
        """Padding sees itself, so that no row of the attention is empty."""
        here = places[:, None]
        seen = (slots == here) | ((slots < here) & (slots >= padding[..., None]))
        return attention.hidden(text[:, places], (places - padding).clamp(min=0), places, seen)

    def write(at: Batch) -> None:
        logits = head(hidden(at.input_ids)[:, 0])
        text.index_copy_(1, at.input_ids + 1, logits.argmax(-1, keepdim=True))

    with _caching(decoder, len(slots)) as attention:
        for start in range(0, width - 1, size := max(1, prefill // rows)):
            hidden(slots[: width - 1][start : start + size])
        places = [Batch(place, place) for place in slots[width - 1 : width - 1 + count, None]]
        step = as_cuda_graph(write, places[0], _stream()) if graph else write
        for written, place in enumerate(places, 1):
            step(place)
            new = text[:, width : width + written]
            if written % _LOOK_EVERY == 0 and (new[..., None] == stops).flatten(1).any(1).all():
                break
    return new


def with_its_own_cache(model: Any, ids: Tensor, count: int, stops: Tensor) -> Any:
    """As `with_our_cache`, for any model, and far slower on a GPU."""
    ends, decoder = stops.tolist(), text_decoder(model)
    settings = transformers.GenerationConfig(eos_token_id=ends or None, pad_token_id=[*ends, 0][0])
    stock = decoder.config._attn_implementation.replace(MASKLESS, "sdpa")  # padding needs a mask
    with holding(model, "generation_config", settings), _attending(decoder, stock):
        return model.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=count,
            use_cache=True,
        )[:, ids.shape[1] :]
