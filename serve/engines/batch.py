"""A batch of sequences in one key-value cache. Sequences join and leave it between steps."""

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from maskllm.errors import UserError


def require_plain_cache(model: PreTrainedModel) -> None:
    output = model(torch.zeros(1, 2, dtype=torch.long, device=model.device), use_cache=True)
    layers = getattr(output.get("past_key_values"), "layers", [None])
    if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers):
        raise UserError(
            f"The transformers engine cannot batch {model.config.model_type} models, whose state is not a "
            "plain key-value cache. Use --engine vllm."
        )


class Batch:
    """Rows are padded on the left, so all end at the same column and sliding windows keep their meaning."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._lengths: list[int] = []
        self._cache = DynamicCache()

    def _states(self, cache: DynamicCache) -> list[list[Tensor]]:
        """Keys and values by layer, each [rows, heads, columns, head width]."""
        return [[state for state in layer[:2] if state is not None] for layer in cache]

    def _replace(self, layer: int, states: list[Tensor]) -> None:
        held = self._cache.layers[layer]
        assert isinstance(held, DynamicLayer)
        held.keys, held.values = states

    def add(self, prompt: list[int], all_logits: bool) -> Tensor:
        """Read a prompt into a new last row. Returns the logits of its last position, or of all."""
        cache = DynamicCache()  # given no config, it keeps whole rows even for sliding-window layers
        ids = torch.tensor([prompt], device=self._model.device)
        output = self._model(ids, past_key_values=cache, use_cache=True, logits_to_keep=int(not all_logits))
        if self._lengths:
            width = max(len(prompt), *self._lengths)
            for layer, new in enumerate(self._states(cache)):
                pairs = zip(self._states(self._cache)[layer], new, strict=True)
                padded = [[pad(t, (0, 0, width - t.shape[2], 0)) for t in pair] for pair in pairs]
                self._replace(layer, [torch.cat(pair) for pair in padded])
        else:
            self._cache = cache
        self._lengths.append(len(prompt))
        logits: Tensor = output.logits[0]
        return logits

    def step(self, ids: list[int]) -> Tensor:
        """Append one token to each row. Returns logits [rows, vocabulary]."""
        device, width = self._model.device, max(self._lengths)
        lengths = torch.tensor(self._lengths, device=device)[:, None]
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
        for layer in range(len(self._cache.layers)):
            self._replace(
                layer, [t[rows, :, -max(self._lengths) :] for t in self._states(self._cache)[layer]]
            )
