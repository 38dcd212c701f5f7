"""The one loop that scores a model on batches of tokens."""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maskllm.data import IGNORED, Batch
from maskllm.errors import UserError
from maskllm.evaluation.uncertainty import exp
from maskllm.io.progress import progress_bar
from maskllm.model.attributes import evaluating
from maskllm.model.checks import require_known_tokens
from maskllm.model.placement import blocks_run_ahead

LOGIT_ROWS = 512  # widened to float32 at a time


class WindowSums(NamedTuple):
    """Sums over the scored tokens of one window."""

    tokens: float
    loss: float
    kl: float
    agreement: float


@dataclass(frozen=True)
class Score:
    perplexity: float
    tokens: int  # that were scored
    windows: int
    loss: float  # nats a token
    accuracy: float  # share of the windows in which every scored token is the model's first choice
    last_token_accuracy: float  # the same for each window's last token alone
    kl: float | None = None  # KL(reference || model), nats a token
    agreement: float | None = None  # share of the tokens where both models have the same first choice
    by_window: tuple[WindowSums, ...] = field(default=(), repr=False, compare=False)


def score(model: Any, batches: Iterable[Batch], windows: int, reference: Any = None) -> Score:
    """`windows` is the number of rows in `batches`. Each label is scored given the tokens before it."""
    sums: list[WindowSums] = []
    right = last_right = 0
    models = list(filter(None, [model, reference]))
    known = (require_known_tokens(model, batch) for batch in batches)
    with ExitStack() as stack:
        for each in models:
            stack.enter_context(evaluating(each))
        bar: Any = stack.enter_context(progress_bar(total=windows, desc="Scoring", unit="window"))
        for batch in stack.enter_context(closing(blocks_run_ahead(models, known, _read_part))):
            batch = batch.to(model.device)
            scored = batch.labels[:, 1:] != IGNORED
            totals, hits = _score_batch(model, reference, batch, scored)
            if not totals.isfinite().all():
                fix = "Use --dtype bfloat16." if model.dtype == torch.float16 else "Check its weights."
                raise UserError(f"The loss of {model.name_or_path or 'the model'} is not finite. {fix}")
            sums += map(WindowSums._make, totals.tolist())
            last = scored & (scored.cumsum(1) == scored.sum(1, keepdim=True))
            right += int((scored.any(1) & (hits == scored).all(1)).sum())
            last_right += int((hits & last).sum())
            bar.update(len(scored))
    if not (tokens := int(sum(window.tokens for window in sums))):
        raise UserError("The data has no token to score. Give more text, or chats that have answers.")
    _, loss, kl, agreement = (sum(column) / tokens for column in zip(*sums, strict=True))
    distance = {} if reference is None else {"kl": max(kl, 0.0), "agreement": agreement}
    return Score(
        exp(loss),
        tokens,
        windows,
        loss,
        right / windows,
        last_right / windows,
        **distance,
        by_window=tuple(sums),
    )


def _score_batch(model: Any, reference: Any, batch: Batch, scored: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's `WindowSums`, and where the model's first choice is the label."""
    labels, logits = batch.labels[:, 1:].flatten(), _logits(model, batch)
    theirs = None if reference is None else _logits(reference, batch.to(reference.device)).to(logits.device)
    values = torch.zeros(4, len(labels), device=logits.device)
    values[0] = scored.flatten()
    hits = torch.zeros_like(labels, dtype=torch.bool)
    for rows in scored.flatten().nonzero()[:, 0].split(LOGIT_ROWS):
        log_q = logits[rows].float().log_softmax(-1)
        choice = log_q.argmax(-1)
        hits[rows] = choice == labels[rows]
        values[1, rows] = -log_q.gather(1, labels[rows, None])[:, 0]
        if theirs is not None:
            log_p = theirs[rows].float().log_softmax(-1)
            p = log_p.exp()
            values[2, rows] = torch.where(p == 0, 0, p * (log_p - log_q)).sum(-1)
            values[3, rows] = (log_p.argmax(-1) == choice).float()
    return values.double().view(4, *scored.shape).sum(-1).T.cpu(), hits.view_as(scored)


def _logits(model: Any, batch: Batch) -> Tensor:
    """[rows * (length - 1), vocabulary]"""
    logits: Tensor = model(**_read_part(batch).inputs()).logits
    return logits.flatten(0, 1)


def _read_part(batch: Batch) -> Batch:
    """The last token predicts nothing, so it is not read."""
    return batch.map(lambda field: field[:, :-1])
