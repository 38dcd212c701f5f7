"""The one loop that scores a model on batches of tokens."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from maskllm.data import IGNORED, Batch, Samples
from maskllm.errors import UserError
from maskllm.progress import progress_bar

# Tokens in one forward pass. Their logits are most of the memory, and a CPU gains nothing from more.
BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
LOGIT_ROWS = 512  # widened to float32 at a time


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


def perplexity(model: Any, samples: Samples, windows: int | None = None) -> Score:
    """Score the first `windows` of `samples`, or all of them, on the model's device."""
    count = min(len(samples), windows or len(samples))
    with fast_dtype(model):
        return score(model, sample_batches(samples, count, batch_tokens(model)), count)


def batch_tokens(model: Any) -> int:
    return BATCH_TOKENS.get(model.device.type, BATCH_TOKENS["cuda"])


def sample_batches(samples: Samples, count: int, tokens: int) -> Iterator[Batch]:
    rows = max(1, tokens // samples.seq_len)
    return (samples.batch(start, min(rows, count - start)) for start in range(0, count, rows))


@torch.no_grad()
def score(model: Any, batches: Iterable[Batch], windows: int, reference: Any = None) -> Score:
    """`windows` is the number of rows in `batches`. Each label is scored given the tokens before it."""
    sums = torch.zeros(3, dtype=torch.float64)
    tokens = right = last_right = 0
    with ExitStack() as stack:
        stack.callback(model.train, model.training)
        model.eval()
        bar: Any = stack.enter_context(progress_bar(total=windows, desc="Scoring", unit="window"))
        for batch in batches:
            batch = _checked(batch, model).to(model.device)
            scored = batch.labels[:, 1:] != IGNORED
            totals, hits = _score_batch(model, reference, batch, scored)
            if not totals.isfinite().all():
                fix = "Use --dtype bfloat16." if model.dtype == torch.float16 else "Check its weights."
                raise UserError(f"The loss of {model.name_or_path or 'the model'} is not finite. {fix}")
            sums += totals
            tokens += int(scored.sum())
            last = scored & (scored.cumsum(1) == scored.sum(1, keepdim=True))
            right += int((scored.any(1) & (hits == scored).all(1)).sum())
            last_right += int((hits & last).sum())
            bar.update(len(scored))
    if not tokens:
        raise UserError("The data has no token to score. Give more text, or chats that have answers.")
    loss, kl, agreement = (sums / tokens).tolist()
    distance = () if reference is None else (max(kl, 0.0), agreement)
    capped = math.exp(min(loss, 700))  # beyond which a float overflows
    return Score(capped, tokens, windows, loss, right / windows, last_right / windows, *distance)


def _score_batch(model: Any, reference: Any, batch: Batch, scored: Tensor) -> tuple[Tensor, Tensor]:
    """The sums of loss, KL and agreement, and where the model's first choice is the label."""
    labels, logits = batch.labels[:, 1:].flatten(), _logits(model, batch)
    theirs = None if reference is None else _logits(reference, batch)
    totals = torch.zeros(3, dtype=torch.float64, device=logits.device)
    hits = torch.zeros_like(labels, dtype=torch.bool)
    for rows in scored.flatten().nonzero()[:, 0].split(LOGIT_ROWS):
        log_q = logits[rows].float().log_softmax(-1)
        choice = log_q.argmax(-1)
        hits[rows] = choice == labels[rows]
        totals[0] -= log_q.gather(1, labels[rows, None]).double().sum()
        if theirs is not None:
            log_p = theirs[rows].float().log_softmax(-1)
            p = log_p.exp()
            totals[1] += torch.where(p == 0, 0, p * (log_p - log_q)).sum(-1).double().sum()
            totals[2] += (log_p.argmax(-1) == choice).sum()
    return totals.cpu(), hits.view_as(scored)


def _logits(model: Any, batch: Batch) -> Tensor:
    """[rows * (length - 1), vocabulary]. The last token predicts nothing, so it is not read."""
    inputs = {key: x[:, :-1] if isinstance(x, Tensor) else x for key, x in batch.inputs().items()}
    logits: Tensor = model(**inputs).logits
    return logits.flatten(0, 1)


def _checked(batch: Batch, model: Any) -> Batch:
    largest, known = int(batch.input_ids.max()), len(model.get_input_embeddings().weight)
    if largest >= known:
        raise UserError(f"The data has token {largest}, and the model only {known}. Use its own tokenizer.")
    return batch


def is_slow(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether this is a CPU that only imitates such 16-bit arithmetic, at many times the cost of float32."""
    if device.type != "cpu" or dtype not in (torch.bfloat16, torch.float16):
        return False
    return dtype == torch.float16 or not torch.cpu._is_avx512_bf16_supported()


@contextmanager
def fast_dtype(model: Any) -> Iterator[None]:
    """Compute in float32 where the model's own type is slow. Afterwards it holds its old tensors."""
    quantized = getattr(model.config, "quantization_config", None)
    slow = is_slow(model.dtype, model.device) and not quantized
    narrow = [(x, x.data) for x in (*model.parameters(), *model.buffers()) if slow and x.dtype == model.dtype]
    try:
        for tensor, data in narrow:
            tensor.data = data.float()
        yield
    finally:
        for tensor, data in narrow:
            tensor.data = data
