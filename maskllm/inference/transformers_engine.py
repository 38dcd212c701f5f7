"""Replies from a transformers model that is in memory, in batches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, StoppingCriteriaList

from maskllm.errors import UserError
from maskllm.inference.reading import ReplyReader
from maskllm.inference.replies import GREEDY, MOST_AT_ONCE, Decoding, Prompt, Reply
from maskllm.io.progress import progress_bar
from maskllm.model.attention import changing_lengths
from maskllm.model.attention_sizes import cached_values
from maskllm.model.attributes import evaluating, holding
from maskllm.model.loading import max_positions
from maskllm.model.placement import (
    COPIED_A_SECOND,
    goes_by_blocks,
    gpu_capacity,
    held_by_blocks,
    placed,
    size_of,
    spare_bytes,
)
from maskllm.model.precision import fast_dtype

# Prompt and reply tokens in one batch. They set the size of the attention cache.
BATCH_TOKENS = {"cpu": 8192, "cuda": 32_768}


class InMemory:
    name = "transformers"

    def __init__(self, model: Any, tokenizer: Any, alone: bool = False) -> None:
        """A model that is `alone` on its device counts on all of its memory, and takes its fastest dtype."""
        self._model, self._tokenizer, self._alone = model, tokenizer, alone

    def __call__(self, prompts: Sequence[Prompt], limit: int, how: Decoding = GREEDY) -> list[Reply]:
        model, positions = self._model, max_positions(self._model.config)
        read = ReplyReader(
            self._tokenizer, [model.generation_config, model.config.get_text_config()], how.role
        )
        rooms = [min(limit, positions - len(each.ids)) if positions else limit for each in prompts]
        if min(rooms, default=1) < 1:
            raise UserError(f"A prompt fills all of the model's {positions:,} positions. Shorten it.")
        sampling = {"do_sample": True, "temperature": how.temperature, "top_k": 0} if how.temperature else {}
        settings = GenerationConfig(
            eos_token_id=read.stops or None, pad_token_id=[*read.stops, 0][0], **sampling
        )
        waiting = sorted(range(len(prompts)), key=lambda index: -len(prompts[index].ids))
        replies: dict[int, Reply] = {}
        bar: Any = progress_bar(total=len(prompts), desc="Generating", unit="reply", disable=not how.progress)
        precision = fast_dtype(model) if self._alone else nullcontext()
        with bar, precision, changing_lengths(), _generating(model, settings, how.seed):
            while waiting:
                room = rooms[waiting[0]]
                size = self._batch_size(len(prompts[waiting[0]].ids), room)
                # A batch stops when its longest prompt runs out of positions, so that goes with its equals.
                batch = [index for index in waiting[:size] if rooms[index] == room]
                del waiting[: len(batch)]
                written = _continue(model, [prompts[n].ids for n in batch], room, read.stops, how.fewest)
                replies |= {n: read(prompts[n], ids) for n, ids in zip(batch, written, strict=True)}
                bar.update(len(batch))
        return [replies[index] for index in range(len(prompts))]

    def close(self) -> None:
        self._model = None
        torch.cuda.empty_cache()

    def _batch_size(self, prompt: int, reply: int) -> int:
        """If alone, from the GPU's size and not from what is free, so that a resumed run batches alike."""
        model, device, tokens = self._model, self._model.device, prompt + reply
        if device.type == "cuda" and goes_by_blocks(model):
            room = gpu_capacity(device) if self._alone else spare_bytes(device)
            return _rows_by_blocks(model, room, prompt, reply)
        if device.type == "cuda" and self._alone:
            return _rows(model, 0.6 * (gpu_capacity(device) - size_of(model)), tokens, tokens)
        return max(1, BATCH_TOKENS.get(device.type, BATCH_TOKENS["cuda"]) // tokens)


class ByBlocks(InMemory):
    """For a model that is larger than its GPU. Each new token takes all the blocks there once."""

    def __init__(self, model: Any, tokenizer: Any, device: torch.device) -> None:
        super().__init__(model, tokenizer, alone=True)
        self._device = device

    def __call__(self, prompts: Sequence[Prompt], limit: int, how: Decoding = GREEDY) -> list[Reply]:
        with placed(self._model, self._device, by_blocks=True):
            return super().__call__(prompts, limit, how)


def seconds_by_blocks(model: Any, gpu_bytes: float, reply: int) -> float:
    """For each token of free text: its share of one pass over the weights. A meta model will do."""
    return size_of(model) / COPIED_A_SECOND / _rows_by_blocks(model, gpu_bytes, 1, reply)


def _rows_by_blocks(model: Any, gpu_bytes: float, prompt: int, reply: int) -> int:
    return _rows(model, 0.8 * (gpu_bytes - held_by_blocks(model)), prompt + reply, prompt)


def _rows(model: Any, room: float, tokens: int, read: int) -> int:
    """How many texts of so many `tokens` are written together, if one pass may `read` so many of each."""
    config = model.config.get_text_config()
    row = tokens * cached_values(config) * model.dtype.itemsize + read * 64 * config.hidden_size
    return int(max(1, min(MOST_AT_ONCE, room // (row + 32 * config.vocab_size))))


def _continue(
    model: Any, prompts: list[Sequence[int]], new_tokens: int, stops: list[int], fewest: int = 0
) -> list[list[int]]:
    """transformers computes ended rows to the last, so once half have ended the rest go on as a new batch.

    By blocks that would save nothing: a pass takes as long as copying the weights does.
    """
    rows = [torch.tensor(ids) for ids in prompts]
    ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left").to(model.device)
    ends = torch.tensor(stops, device=model.device)

    def half_ended(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
        return (torch.isin(tokens[:, -1], ends).float().mean() >= 0.5).expand(len(tokens))

    output = model.generate(
        ids.clamp(min=0),
        attention_mask=(ids >= 0).long(),
        max_new_tokens=new_tokens,
        min_new_tokens=fewest or None,
        stopping_criteria=StoppingCriteriaList([] if goes_by_blocks(model) else [half_ended]),
        use_cache=True,
    )
    replies: list[list[int]] = output[:, ids.shape[1] :].tolist()
    unfinished = [index for index, reply in enumerate(replies) if reply[-1] not in stops]
    if unfinished and (left := new_tokens - len(replies[0])):
        rests = _continue(model, [[*prompts[n], *replies[n]] for n in unfinished], left, stops)
        for index, rest in zip(unfinished, rests, strict=True):
            replies[index] += rest
    return replies


@contextmanager
def _generating(model: Any, settings: GenerationConfig, seed: int) -> Iterator[None]:
    """Afterwards the model has its own settings and mode again, and torch its random state."""
    gpus = [model.device] if model.device.type == "cuda" else []
    with torch.random.fork_rng(gpus), evaluating(model), holding(model, "generation_config", settings):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        yield
