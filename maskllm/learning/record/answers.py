"""How well a mask does the task on the validation split, and when that is more than noise."""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from maskllm.data import IGNORED, Batch, Splits, scored_runs
from maskllm.learning.loss import chunk_tokens
from maskllm.learning.trainer import Trainer, Validation

EVIDENCE = 2  # standard errors; a run looks about ten times, so the usual 1.64 would mislead too often


class WrittenTask(NamedTuple):
    """Prompts whose replies must be written out to be scored."""

    prompts: Sequence[Sequence[int]]
    limit: int  # of a reply's tokens
    score: Callable[[int, list[int]], float]  # of a reply to the prompt with that number, from 0 to 1
    way: str  # changes with the way of scoring


def is_clearly_better(scores: Sequence[float], others: Sequence[float]) -> bool:
    """McNemar's test, which holds for graded scores too. Those of other examples show nothing."""
    gains = [a - b for a, b in zip(scores, others, strict=True)] if len(scores) == len(others) else []
    return sum(gains) > EVIDENCE * math.hypot(*gains)


def validated(
    trainer: Trainer, splits: Splits, choices: Tensor, task: WrittenTask | None
) -> tuple[Validation, list[float]]:
    """With a score for each answer, in an order that no layout changes. Running text has no scores."""
    exact: dict[tuple[int, int], float] = {}

    def note(batch: Batch, hidden: Tensor) -> None:
        exact.update(_exact_answers(trainer, batch, hidden))

    has_answers = any(stretch.corpus.examples for stretch in splits.stretches.get("validation", ()))
    found = trainer.validate(splits.validation, choices, note if has_answers and not task else None)
    workers = trainer.ranks.host
    if task:
        replies = trainer.replies(task.prompts, task.limit, splits.stops)
        exact = {(0, n): task.score(n, replies[n]) for n in range(workers.rank, len(replies), workers.size)}
    # One verdict, whatever the workers' rounding.
    everyone = workers.exchange((found, exact))
    scores = {key: score for _, own in everyone for key, score in own.items()}
    return everyone[0][0], [scores[key] for key in sorted(scores)]


def _exact_answers(trainer: Trainer, batch: Batch, hidden: Tensor) -> dict[tuple[int, int], float]:
    """Greedy decoding gives an answer just if each of its tokens is the likeliest after those before it."""
    head, labels = trainer.loss.head, batch.labels[:, 1:]
    scored = labels != IGNORED
    parts = hidden[:, :-1][scored].split(chunk_tokens(head.vocabulary, hidden.is_cuda))
    wrong = torch.zeros_like(scored)
    wrong[scored] = torch.cat([head(part).argmax(-1) for part in parts]) != labels[scored]
    found = {}
    for ids, own, missed in zip(batch.input_ids.cpu(), labels.cpu(), wrong.cpu(), strict=True):
        window = zlib.crc32(ids.numpy().data)
        for start, end in scored_runs(own.numpy()):
            found[window, start] = float(not missed[start:end].any())
    return found
