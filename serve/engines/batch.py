"""A batch of sequences in one key-value cache. Sequences join and leave it between steps."""

from typing import Any

import psutil
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from maskllm.errors import UserError
from maskllm.model.attention import changing_lengths
from maskllm.model.attention_sizes import cached_values
from maskllm.model.loading import max_positions
from maskllm.model.placement import gpu_capacity

_NO_STATED_LIMIT = 8192  # positions, for a model such as BLOOM


def require_plain_cache(model: PreTrainedModel) -> None:
    output = model(torch.zeros(1, 2, dtype=torch.long, device=model.device), use_cache=True)
    layers = getattr(output.get("past_key_values"), "layers", [None])
    if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers):
        raise UserError(
            f"The transformers engine cannot batch {model.config.model_type} models, whose state is not a "
            "plain key-value cache. Use --engine vllm."
        )


def fitting_context(model: PreTrainedModel) -> int:
    """The model's positions, as far as one sequence fits in half of the memory that the weights leave."""
    memory = gpu_capacity(model.device) if model.device.type == "cuda" else psutil.virtual_memory().total
    logits = model.config.get_text_config().vocab_size  # a scored prompt has them for every token
    token = (cached_values(model.config) + logits) * model.dtype.itemsize
    fitting = (memory - model.get_memory_footprint()) // (2 * token)
    return int(max(2, min(fitting, max_positions(model.config) or _NO_STATED_LIMIT)))


def rope_switches(model: PreTrainedModel) -> set[int]:
    """The lengths past which LongRoPE uses other frequencies. transformers picks them by the longest row."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    kinds = [kind for kind in (rope, *rope.values()) if isinstance(kind, dict)]  # or one for each layer type
    return {kind["original_max_position_embeddings"] for kind in kinds if kind.get("rope_type") == "longrope"}


def prefill(model: PreTrainedModel, ids: list[int], all_logits: bool) -> tuple[DynamicCache, Tensor]:
    """Read one sequence alone. Returns its cache, and the logits of its last position or of all."""
    cache = DynamicCache()  # given no config, it keeps whole rows even for sliding-window layers
    row = torch.tensor([ids], device=model.device)
    with changing_lengths():
        output = model(row, past_key_values=cache, use_cache=True, logits_to_keep=int(not all_logits))
    return cache, output.logits[0]


def _stack(width: int, *states: Tensor) -> Tensor:
    return torch.cat([pad(state, (0, 0, width - state.shape[2], 0)) for state in states])


class CachedBatch:
    """Rows are padded on the left, so all end at the same column and sliding windows keep their meaning."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._lengths: list[int] = []
        self._cache: Any = DynamicCache()  # a layer's keys and values are [rows, heads, columns, head width]

    def add(self, cache: Any) -> None:
        """Take one sequence's cache as the new last row."""
        length = cache.get_seq_length()
        if self._lengths:
            width = max(length, *self._lengths)
            for held, new in zip(self._cache.layers, cache.layers, strict=True):
                held.keys = _stack(width, held.keys, new.keys)
                held.values = _stack(width, held.values, new.values)
        else:
            self._cache = cache
        self._lengths.append(length)

    def step(self, ids: list[int]) -> Tensor:
        """Append one token to each row. Returns logits [rows, vocabulary]."""
        device, width = self._model.device, max(self._lengths)
        lengths = torch.tensor(self._lengths, device=device)[:, None]
        with changing_lengths():
            output = self._model(
                torch.tensor(ids, device=device)[:, None],
                attention_mask=(torch.arange(width + 1, device=device) >= width - lengths).long(),
                position_ids=lengths,
                past_key_values=self._cache,
                use_cache=True,
            )
        self._lengths = [length + 1 for length in self._lengths]
        logits: Tensor = output.logits[:, -1]
        return logits

    def keep(self, rows: list[int]) -> None:
        """Drop the other rows, and the padding that only they needed."""
        if rows and len(rows) == len(self._lengths):
            return
        self._lengths = [self._lengths[row] for row in rows]
        if not rows:
            self._cache = DynamicCache()
        for held in self._cache.layers:
            held.keys, held.values = (t[rows, :, -max(self._lengths) :] for t in (held.keys, held.values))
