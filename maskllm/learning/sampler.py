"""Greedy replies of the model that a worker holds, in large batches."""

import sys
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from maskllm.learning import decoding
from maskllm.learning.parallel.ranks import Ranks
from maskllm.model.attention import changing_lengths
from maskllm.model.attention_sizes import cached_values
from maskllm.model.head import Head
from maskllm.model.layers import text_decoder
from maskllm.model.loading import max_positions
from maskllm.model.placement import gpu_capacity

MOST_ROWS, MOST_PREFILL = 1024, 16_384  # replies in a batch, and tokens in one pass over their prompts
MOST_GPU_BYTES, CPU_BYTES = 16 << 30, 1 << 29  # for a batch's cache and logits
STAGES = 32, 128  # the fewest and the most tokens after which the unfinished replies form new batches


class Question(NamedTuple):
    prompt: Sequence[int]
    limit: int  # of new tokens


class ReplySampler:
    def __init__(self, model: Any, head: Head, ranks: Ranks, device: torch.device) -> None:
        self._model, self._decoder, self._head = model, text_decoder(model), head
        self._ranks, self._device = ranks, device
        self._positions = max_positions(model.config) or sys.maxsize

    @torch.no_grad()
    def __call__(self, requests: Sequence[Question], stops: Sequence[int]) -> list[list[int]]:
        """Every worker calls this, and gets all replies, each with its stop token if it came to one."""
        data = self._ranks.data
        # The blocks are compiled for the shape of a training batch.
        with torch.compiler.set_stance("force_eager"), changing_lengths():
            parts = data.exchange(self._replies(requests[data.rank :: data.size], stops))
        torch.cuda.empty_cache()
        return [parts[index % data.size][index // data.size] for index in range(len(requests))]

    def _replies(self, requests: Sequence[Question], stops: Sequence[int]) -> list[list[int]]:
        texts, room = [list(each.prompt) for each in requests], self._bytes()
        ends = [min(len(each.prompt) + each.limit, self._positions) for each in requests]
        waiting = [n for n, text in enumerate(texts) if len(text) < ends[n]]
        stage = min(max(max((each.limit for each in requests), default=0) // 4, STAGES[0]), STAGES[1])
        if decoding.takes_our_cache(self._decoder, max(ends, default=0), self._device):
            prefill = min(MOST_PREFILL, room // (64 * self._head.projection.weight.shape[1]))
            graph = self._device.type == "cuda" and self._ranks.tensor.size == 1
            decode = partial(decoding.with_our_cache, self._decoder, self._head, prefill=prefill, graph=graph)
        else:
            decode = partial(decoding.with_its_own_cache, self._model)
        stop_ids = torch.tensor(stops, dtype=torch.long, device=self._device)
        while waiting:
            waiting.sort(key=lambda n: len(texts[n]))  # the shortest go first, and then join the longer
            fits = (
                n for n, at in enumerate(waiting, 1) if n * self._row_bytes(len(texts[at]) + stage) <= room
            )
            size = min(max(fits, default=1), MOST_ROWS)
            batch, waiting = waiting[:size], waiting[size:]
            rows = [torch.tensor(texts[n]) for n in batch]
            ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
            count = min(stage, max(ends[n] - len(texts[n]) for n in batch), self._positions - ids.shape[1])
            written = decode(ids.to(self._device), count, stop_ids)
            for n, new in zip(batch, written.tolist(), strict=True):
                stop = next((place for place, token in enumerate(new, 1) if token in stops), count)
                texts[n] += new[: min(stop, ends[n] - len(texts[n]))]
                if texts[n][-1] not in stops and len(texts[n]) < ends[n]:
                    waiting.append(n)
        return [text[len(each.prompt) :] for text, each in zip(texts, requests, strict=True)]

    def _bytes(self) -> int:
        if self._device.type != "cuda":
            return CPU_BYTES
        torch.cuda.empty_cache()
        # Gaps between our tensors count against a cap too.
        allowed = gpu_capacity(self._device) - torch.cuda.memory_reserved(self._device)
        free = min(torch.cuda.mem_get_info(self._device)[0], allowed)
        return min(min(self._ranks.tensor.exchange(free)) // 2, MOST_GPU_BYTES)

    def _row_bytes(self, tokens: int) -> int:
        return tokens * self._token_bytes + 16 * self._head.vocabulary

    @cached_property
    def _token_bytes(self) -> int:
        return int(cached_values(self._model.config) * self._model.dtype.itemsize // self._ranks.tensor.size)
