"""The `eval` command's work: put the same text, prompts and tasks to each model, and judge the results."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from maskllm.config.evaluate import HIGHER_IS_BETTER, EvalOptions
from maskllm.errors import UserError
from maskllm.evaluation.candidates import Candidate, candidates, running
from maskllm.evaluation.comparison import Comparison, ModelRow
from maskllm.evaluation.harness import Harness
from maskllm.evaluation.passages import Passage, Task, passage_task
from maskllm.evaluation.score import Score
from maskllm.evaluation.tasks import open_task
from maskllm.evaluation.uncertainty import FEW_PROMPTS, small_test_warning
from maskllm.inference.prompts import load_prompts, tokenised
from maskllm.inference.replies import Reply, generate_replies
from maskllm.model.loading import load_config, load_tokenizer, max_positions, pick_device, window_length
from maskllm.model.precision import fast_dtype

log = logging.getLogger(__name__)

PAPER_WINDOW = 4096
# They mean nothing beside the same figures in another vocabulary.
_PER_TOKEN = ("perplexity", "loss", "adjusted_perplexity", "last_token_accuracy", "perplexity_ratio")


@dataclass(frozen=True)
class Evaluation:
    protocol: dict[str, Any]
    comparison: Comparison
    rows: list[ModelRow]  # --model's first, then those of --compare and --baselines
    failures: list[str]  # the thresholds that were missed
    warnings: list[str]


def evaluate(options: EvalOptions) -> Evaluation:
    """Bad input is refused before the first model is scored."""
    device, rows = pick_device(options), [ModelRow(candidate) for candidate in candidates(options)]
    work = _Work(options, [options.reference or options.model, *(row.candidate.model for row in rows)])

    def fill(row: ModelRow) -> None:  # a function, so that each model is freed before the next
        with running(options, row.candidate, device) as (model, row.method):
            work.fill(row, model)

    with ExitStack() as stack:
        if dense := work.comparison.dense:
            model, _ = stack.enter_context(running(options, dense.candidate, device))
            work.fill(dense, model)
            work.reference = model
        for row in rows:
            fill(row)
    failures = list(_failures(rows, options.limits()))
    return Evaluation(work.protocol(), work.comparison, rows, failures, work.warnings(rows[0]))


def wikitext2(model: Any, tokenizer: PreTrainedTokenizerBase, path: str | Path, seq_len: int) -> Score:
    """WikiText-2 by the pruning papers' protocol, on the model's device."""
    return score_task(model, tokenizer, EvalOptions(task="wikitext2", data=(str(path),), seq_len=seq_len))


def score_task(
    model: Any, tokenizer: PreTrainedTokenizerBase, options: EvalOptions, reference: Any = None
) -> Score:
    """Score a model in memory, on its own device. A `reference` model adds KL divergence and agreement."""
    if _logit_count(model.config) != _logit_count((reference or model).config):
        raise UserError("--reference has another vocabulary than the model. Give the model's dense form.")
    task = open_task(options, tokenizer, _window(options, model.config)).fitted(model, reference)
    with fast_dtype(model), fast_dtype(reference or model):
        return task.score(model, reference)


class _Inputs(NamedTuple):
    """The prompts and the text in one model's own tokens."""

    tokenizer: Any
    prompts: list[list[int]]
    own_task: Task | None  # only where the vocabulary is not that of --model
    foreign: bool


class _Work:
    """What every model is asked, and how the reference answered."""

    def __init__(self, options: EvalOptions, names: list[str]) -> None:
        self.options, self.config, self.tokenizer = options, load_config(options), load_tokenizer(options)
        self.window = _window(options, self.config)
        self.task = open_task(options, self.tokenizer, self.window) if options.scores_data else None
        self.prompts = load_prompts(options) if options.prompts else []
        if "exact_match" in options.limits() and all(prompt.answer is None for prompt in self.prompts):
            raise UserError("No record of --prompts holds an answer, so exact_match has nothing to compare.")
        self.inputs = {name: self._inputs_for(name) for name in dict.fromkeys(names)}
        self.harness = Harness(options.harness, options.harness_limit) if options.harness else None
        self.reference: Any = None
        self.comparison = Comparison(
            self.prompts, ModelRow(Candidate(options.reference)) if options.reference else None
        )

    def fill(self, row: ModelRow, model: Any) -> None:
        log.info("Evaluating %s.", row.candidate.label())
        inputs, row.dtype = self.inputs[row.candidate.model], str(model.dtype).removeprefix("torch.")
        if self.prompts:
            replies = generate_replies(model, inputs.tokenizer, inputs.prompts, self.options.reply_tokens)
            self.comparison.add_replies(row, replies)
        if row is self.comparison.dense:
            for name, what in (("valid_json", "JSON"), ("valid_tool_calls", "a tool call")):
                if name in self.options.limits() and name not in row.figures.values:
                    raise UserError(
                        f"No reply of --reference is {what}, so {name} cannot be judged. Leave it out."
                    )
            self.task = self.task or _replies_task(self.options, inputs.prompts, row.replies)
        if task := inputs.own_task if inputs.foreign else self.task:
            reference = None if inputs.foreign else self.reference
            self.comparison.add_text(row, task.fitted(model, reference), model, inputs.tokenizer, reference)
            for name in _PER_TOKEN if inputs.foreign else ():
                row.figures.values.pop(name, None)
                row.figures.intervals.pop(name, None)
        if self.harness:
            row.harness = self.harness.run(model, inputs.tokenizer)

    def protocol(self) -> dict[str, Any]:
        options, protocol = self.options, dict(self.task.protocol if self.task else {})
        if self.prompts:
            protocol |= {"prompt_data": list(options.prompts), "prompts": len(self.prompts)}
            protocol |= {
                "reply_tokens": options.reply_tokens,
                "chat_template": bool(self.tokenizer.chat_template),
            }
        return protocol | ({"harness_limit": options.harness_limit} if self.harness else {})

    def warnings(self, row: ModelRow) -> list[str]:
        found = [small_test_warning([w.tokens for w in row.windows]) if self.options.scores_data else None]
        dense = self.comparison.dense
        if 0 < len(self.prompts) < FEW_PROMPTS:
            found.append(f"Rates over {len(self.prompts)} prompts are rough. Use at least {FEW_PROMPTS}.")
        if dense and dense.figures.values.get("stop_rate", 1) < 0.5:
            found.append(
                "Most dense replies were cut off too, so stop_rate says little. Raise --reply-tokens."
            )
        return [warning for warning in found if warning]

    def _inputs_for(self, name: str) -> _Inputs:
        options = replace(self.options, model=name)
        config = self.config if name == self.options.model else load_config(options)
        tokenizer = self.tokenizer if name == self.options.model else load_tokenizer(options)
        foreign, limit = tokenizer.get_vocab() != self.tokenizer.get_vocab(), max_positions(config)
        other_logits = options.reference and _logit_count(config) != _logit_count(self.config)
        if (foreign and name == options.reference) or (other_logits and not foreign):
            raise UserError(
                f"{name} has another vocabulary than {self.options.model}, so their predictions cannot be "
                "compared token by token. Give it to --compare, without --reference."
            )
        prompts = tokenised(self.prompts, tokenizer, limit)
        if self.task is None or not foreign:
            if self.task and self.window > (limit or self.window):
                raise UserError(
                    f"{name} has {limit} positions, and the window is {self.window}. Set --seq-len."
                )
            return _Inputs(tokenizer, prompts, None, foreign)
        if options.objective != "causal":
            raise UserError(
                f"{name} has another vocabulary, so --objective {options.objective} would give it other "
                "targets than the rest. Score it on its own."
            )
        if self.task.running_text:
            return _Inputs(tokenizer, prompts, self.task.retokenised(self.tokenizer, tokenizer, limit), True)
        if options.max_tokens or self.task.samples is not None:
            raise UserError(
                f"{name} has another vocabulary, so --max-tokens, a blend or a token store would give it "
                "other records than the rest. Give a file that holds just the records to score."
            )
        return _Inputs(
            tokenizer, prompts, open_task(options, tokenizer, min(self.window, limit or self.window)), True
        )


def _replies_task(options: EvalOptions, prompts: list[list[int]], replies: Sequence[Reply]) -> Task | None:
    """With prompts and no data, the text to score is what the dense model wrote."""
    rows = [
        (torch.tensor(ids + reply.ids), len(ids))
        for ids, reply in zip(prompts, replies, strict=True)
        if reply.ids
    ]
    protocol = {"task": "replies", "data": list(options.prompts), "scored": "the dense model's replies"}
    return passage_task(protocol, [Passage(ids, ids, first) for ids, first in rows]) if rows else None


def _window(options: EvalOptions, config: PreTrainedConfig) -> int:
    if options.seq_len is None and options.task not in ("perplexity", "lambada"):
        return min(PAPER_WINDOW, max_positions(config) or PAPER_WINDOW)
    return window_length(config, options.seq_len)


def _logit_count(config: PreTrainedConfig) -> int:
    return int(config.get_text_config().vocab_size)


def _failures(rows: list[ModelRow], limits: dict[str, float]) -> Iterator[str]:
    """Baselines are there for comparison, so they fail nothing."""
    for row in (row for row in rows if not row.candidate.baseline):
        for name, limit in limits.items():
            what = f"{row.candidate.label()}: {name}"
            if (value := row.figures.values.get(name)) is None:
                if row is rows[0]:
                    yield f"{what} could not be measured"
            elif name in HIGHER_IS_BETTER:
                if value < limit:
                    yield f"{what} {value:.6g} is below {limit:g}"
            elif value > limit:
                yield f"{what} {value:.6g} is above {limit:g}"
            elif name == "length_ratio" and value < 1 / limit:
                yield f"{what} {value:.6g} is below 1/{limit:g}"
