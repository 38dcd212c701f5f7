"""The `eval` command's work: score one model or several by one protocol, and judge them."""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from maskllm.config.evaluate import HIGHER_IS_BETTER, EvalOptions
from maskllm.data import require_segments
from maskllm.errors import UserError
from maskllm.evaluation.score import Score, batch_tokens, fast_dtype, score
from maskllm.evaluation.tasks import Task, open_task
from maskllm.kernels import kernel_name
from maskllm.masks import Mask, find_mask, load_mask
from maskllm.models import (
    load_config,
    load_model,
    load_tokenizer,
    max_positions,
    pick_device,
    require_dense,
    window_length,
)
from maskllm.packed import is_packed, unpack_model

log = logging.getLogger(__name__)

PAPER_WINDOW = 4096


@dataclass(frozen=True)
class Evaluation:
    protocol: dict[str, Any]
    results: list[dict[str, Any]]  # --model's first, then those of --compare
    reference: dict[str, Any] | None
    failures: list[str]  # the thresholds that were missed


@dataclass(frozen=True)
class _Entry:
    model: str
    mask_name: str = ""
    mask: Mask | None = None


def evaluate(options: EvalOptions) -> Evaluation:
    """Every model gets the same windows. All that can be refused is refused before the first is scored."""
    device, config, tokenizer = pick_device(options), load_config(options), load_tokenizer(options)
    window = _window(options, config)
    entries = _entries(options)
    for name in dict.fromkeys([options.reference or options.model, *(entry.model for entry in entries)]):
        if name != options.model:
            _require_comparable(replace(options, model=name), options, config, tokenizer, window)
    task = open_task(options, tokenizer, window)
    with ExitStack() as stack:
        reference = baseline = None
        if options.reference:
            reference = stack.enter_context(_running(options, _Entry(options.reference), device))
            baseline = _result(_Entry(options.reference), reference, task)
        results = [_load_and_score(options, entry, device, task, reference) for entry in entries]
    return Evaluation(task.protocol, results, baseline, list(_failures(results, options.limits())))


def wikitext2(model: Any, tokenizer: PreTrainedTokenizerBase, path: str | Path, seq_len: int) -> Score:
    """WikiText-2 by the pruning papers' protocol, on the model's device."""
    return score_task(model, tokenizer, EvalOptions(task="wikitext2", data=(str(path),), seq_len=seq_len))


def score_task(model: Any, tokenizer: PreTrainedTokenizerBase, options: EvalOptions) -> Score:
    """Score a model in memory, on its own device."""
    task = open_task(options, tokenizer, _window(options, model.config))
    if task.samples is not None:
        require_segments(model, task.samples)
    with fast_dtype(model):
        return score(model, task.batches(batch_tokens(model)), task.windows)


def label(result: dict[str, Any]) -> str:
    return " + ".join(filter(None, [result["model"], result["mask"]]))


def _window(options: EvalOptions, config: PreTrainedConfig) -> int:
    if options.seq_len is None and options.task not in ("perplexity", "lambada"):
        return min(PAPER_WINDOW, max_positions(config) or PAPER_WINDOW)
    return window_length(config, options.seq_len)


def _entries(options: EvalOptions) -> list[_Entry]:
    named = [(options.model, options.mask)]
    named += [(options.model, name) if find_mask(name) else (name, "") for name in options.compare]
    if not any(mask for _, mask in named):
        return [_Entry(model) for model, _ in named]
    if not is_packed(config := load_config(options)):
        require_dense(config)
    base = load_model(replace(options, dtype="auto"))  # mapped, so that only what a mask checks is read
    unpack_model(base)
    entries = [_Entry(model, name, load_mask(name, base) if name else None) for model, name in named]
    for entry in entries:
        if entry.mask is not None:
            entry.mask.require_applicable(base)
    return entries


def _require_comparable(
    other: EvalOptions,
    options: EvalOptions,
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    window: int,
) -> None:
    theirs = load_config(other)
    sizes = {each.get_text_config().vocab_size for each in (theirs, config)}
    if load_tokenizer(other).get_vocab() != tokenizer.get_vocab() or (options.reference and len(sizes) > 1):
        raise UserError(
            f"{other.model} has another vocabulary than {options.model}, so their figures for a token cannot "
            "be compared. Score it in a call of its own."
        )
    if window > (limit := max_positions(theirs) or window):
        raise UserError(f"{other.model} has {limit} positions, and the window is {window}. Set --seq-len.")


@contextmanager
def _running(options: EvalOptions, entry: _Entry, device: torch.device) -> Iterator[PreTrainedModel]:
    model: Any = load_model(replace(options, model=entry.model))
    if is_packed(model.config) and (entry.mask is not None or device.type == "cpu"):
        log.info("%s is unpacked to be scored, so no 2:4 kernel runs.", entry.model)
        unpack_model(model)
    if entry.mask is not None:
        entry.mask.apply(model)
    if is_packed(model.config):
        log.info("%s runs on %s.", entry.model, kernel_name(device, model.dtype))
    model.to(device)
    with ExitStack() as stack:
        if options.dtype == "auto":
            stack.enter_context(fast_dtype(model))
        yield model


def _load_and_score(
    options: EvalOptions, entry: _Entry, device: torch.device, task: Task, reference: Any
) -> dict[str, Any]:
    """A function of its own, so that one model is freed before the next is loaded."""
    with _running(options, entry, device) as model:
        return _result(entry, model, task, reference)


def _result(entry: _Entry, model: Any, task: Task, reference: Any = None) -> dict[str, Any]:
    if task.samples is not None:
        require_segments(model, task.samples)
    found = score(model, task.batches(batch_tokens(model)), task.windows, reference)
    result: dict[str, Any] = {"model": entry.model, "mask": entry.mask_name or None}
    if task.protocol["task"] == "lambada":
        result |= {"accuracy": found.accuracy, "last_token_accuracy": found.last_token_accuracy}
    result |= {"perplexity": found.perplexity, "loss": found.loss}
    if task.tokens_per_word is not None:
        result["adjusted_perplexity"] = math.exp(min(found.loss * task.tokens_per_word, 700))
    if reference is not None:
        result |= {"kl": found.kl, "agreement": found.agreement}
    dtype = str(model.dtype).removeprefix("torch.")
    return result | {"tokens": found.tokens, "windows": found.windows, "dtype": dtype}


def _failures(results: list[dict[str, Any]], limits: dict[str, float]) -> Iterator[str]:
    for result in results:
        for name, limit in limits.items():
            if result[name] < limit if HIGHER_IS_BETTER[name] else result[name] > limit:
                side = "below" if HIGHER_IS_BETTER[name] else "above"
                yield f"{label(result)}: {name} {result[name]:.6g} is {side} {limit:g}"
