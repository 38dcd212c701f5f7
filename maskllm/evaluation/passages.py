"""A task: the windows of tokens that every model in a table is scored on."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from maskllm.data import IGNORED, Batch, Samples
from maskllm.evaluation.score import Score, score
from maskllm.evaluation.tokens import encode
from maskllm.evaluation.windows import Window, sliding_windows
from maskllm.model.attention import changing_lengths
from maskllm.model.checks import fit_samples
from maskllm.model.placement import spare_bytes

# Tokens in one forward pass. Their logits are most of the memory, and a CPU gains nothing from more.
BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
LOGIT_COPIES = 6  # of both models and of a soft cap, and as much again for all else


class Passage(NamedTuple):
    """One window. Its labels before `first` are not scored."""

    ids: Tensor
    labels: Tensor
    first: int


@dataclass(frozen=True)
class Task:
    protocol: dict[str, Any]  # all that is needed to compare the result with another
    windows: int
    batches: Callable[[int], Iterator[Batch]]  # of about so many tokens
    tokens_per_word: float | None = None  # for WikiText-103's adjusted perplexity
    samples: Samples | None = None  # if the data was tokens already
    running_text: bool = False  # and not chats, answers or last words

    def fitted(self, *models: Any) -> "Task":
        """The same tokens, in rows that all of `models` can read."""
        task = self
        for model in filter(None, models):
            if task.samples is not None and (samples := fit_samples(model, task.samples)) is not task.samples:
                task = samples_task(task.protocol, samples)
        return task

    def score(self, model: Any, reference: Any = None) -> Score:
        tokens = BATCH_TOKENS.get(model.device.type, BATCH_TOKENS["cuda"])
        logits = model.config.get_text_config().vocab_size * model.dtype.itemsize
        while tokens > 1 and LOGIT_COPIES * tokens * logits > spare_bytes(model.device):
            tokens //= 2
        with changing_lengths() if self.samples is None else nullcontext():  # samples have one length
            return score(model, self.batches(tokens), self.windows, reference)

    def rows(self) -> Iterator[Passage]:
        for batch in self.batches(1):
            yield Passage(batch.input_ids[0], batch.labels[0], 1)

    def text_bytes(self, tokenizer: Any) -> list[int]:
        """For each window, the UTF-8 bytes of the text that is scored."""
        scored = (row.labels[1:][row.labels[1:] != IGNORED].tolist() for row in self.rows())
        settings = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return [len(tokenizer.decode(ids, **settings).encode(errors="replace")) for ids in scored]

    def retokenised(self, own: Any, other: Any, limit: int | None) -> "Task":
        """The same running text with the same context, for the tokenizer `other` and `limit` positions."""

        def convert(ids: Tensor) -> list[int]:
            text = own.decode(ids[int(ids[0] == own.bos_token_id) :], clean_up_tokenization_spaces=False)
            for special in own.all_special_tokens:  # they stand between documents
                text = text.replace(special, other.eos_token or "\n\n")
            return encode(other, text)

        passages = []
        for row in self.rows():
            context = 1 + int((row.labels[1:] != IGNORED).int().argmax())
            ids, first = torch.tensor(convert(row.ids), dtype=torch.int64), len(convert(row.ids[:context]))
            labels = ids.masked_fill(torch.arange(len(ids)) < first, IGNORED)
            passages += passages_of(ids, labels, sliding_windows(len(ids), limit or max(len(ids), 2)))
        return passage_task(self.protocol, passages)


def samples_task(protocol: dict[str, Any], samples: Samples, most: int | None = None) -> Task:
    count = min(len(samples), most or len(samples))

    def batches(tokens: int) -> Iterator[Batch]:
        rows = max(1, tokens // samples.seq_len)
        return (samples.batch(start, min(rows, count - start)) for start in range(0, count, rows))

    task = Task(protocol, count, batches, samples=samples)
    return replace(task, running_text=not samples.traits.packed and not samples.traits.prompted)


def passage_task(protocol: dict[str, Any], passages: list[Passage]) -> Task:
    longest_first = sorted(passages, key=lambda passage: -len(passage.ids))
    return Task(protocol, len(passages), partial(_batches, longest_first))


def passages_of(ids: Tensor, labels: Tensor, windows: list[Window]) -> list[Passage]:
    return [Passage(ids[start:end], labels[start:end], first - start) for start, end, first in windows]


def _batches(passages: list[Passage], tokens: int) -> Iterator[Batch]:
    """Padding goes on the right, where a causal model cannot see it, so no attention mask is needed."""
    start = 0
    while start < len(passages):
        rows = passages[start : start + max(1, tokens // len(passages[start].ids))]
        labels = pad_sequence([row.labels for row in rows], batch_first=True, padding_value=IGNORED)
        labels[torch.arange(labels.shape[1]) < torch.tensor([[row.first] for row in rows])] = IGNORED
        yield Batch(pad_sequence([row.ids for row in rows], batch_first=True), labels)
        start += len(rows)
