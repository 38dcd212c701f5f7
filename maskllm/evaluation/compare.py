"""The `eval` command's work: put the same text, prompts and tasks to each model, and judge the results."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from maskllm.config.evaluate import HIGHER_IS_BETTER, EvalOptions
from maskllm.errors import UserError
from maskllm.evaluation.contenders import Contender, contenders, running
from maskllm.evaluation.figures import text_figures
from maskllm.evaluation.harness import Harness
from maskllm.evaluation.passages import Passage, Task, passage_task
from maskllm.evaluation.replies import judge, side_by_side
from maskllm.evaluation.score import Score, WindowSums
from maskllm.evaluation.tasks import open_task
from maskllm.evaluation.uncertainty import FEW_PROMPTS, small_test_warning
from maskllm.inference.prompts import load_prompts, tokenised
from maskllm.inference.replies import Reply, generate_replies
from maskllm.model.loading import load_config, load_tokenizer, max_positions, pick_device, window_length
from maskllm.model.precision import fast_dtype

log = logging.getLogger(__name__)

PAPER_WINDOW = 4096
# They mean nothing beside the same figures in another vocabulary.
_PER_TOKEN = ("perplexity", "loss", "adjusted_perplexity", "last_token_accuracy", "sources")


@dataclass(frozen=True)
class Evaluation:
    protocol: dict[str, Any]
    results: list[dict[str, Any]]  # --model's first, then those of --compare and --baselines
    reference: dict[str, Any] | None
    failures: list[str]  # the thresholds that were missed
    warnings: list[str]


def evaluate(options: EvalOptions) -> Evaluation:
    """Bad input is refused before the first model is scored."""
    device, rows = pick_device(options), contenders(options)
    comparison = _Contest(
        options, [options.model, options.reference or options.model, *(row.model for row in rows)]
    )

    def result(row: Contender) -> dict[str, Any]:  # a function, so that each model is freed before the next
        with running(options, row, device) as (model, names):
            return comparison.result(model, names)

    with ExitStack() as stack:
        reference = None
        if options.reference:
            reference = comparison.set_reference(
                *stack.enter_context(running(options, Contender(options.reference), device))
            )
        results = [result(row) for row in rows]
    failures = list(_failures(results, options.limits()))
    return Evaluation(comparison.protocol(), results, reference, failures, comparison.warnings(results[0]))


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


def label(result: dict[str, Any]) -> str:
    name = " + ".join(filter(None, [result["model"], result["mask"]]))
    return f"{name} in {result['baseline']}" if "baseline" in result else name


class _Inputs(NamedTuple):
    """The prompts and the text in one model's own tokens."""

    tokenizer: Any
    prompts: list[list[int]]
    own_task: Task | None  # only where the vocabulary is not that of --model
    foreign: bool


class _Contest:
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
        self.dense_replies: list[Reply] | None = None
        self.dense_windows: tuple[WindowSums, ...] = ()

    def set_reference(self, model: Any, names: dict[str, Any]) -> dict[str, Any]:
        inputs = self.inputs[names["model"]]
        self.dense_replies = self._replies(model, inputs)
        found = judge(self.prompts, self.dense_replies, self.dense_replies).values if self.prompts else {}
        for name, what in (("valid_json", "JSON"), ("valid_tool_calls", "a tool call")):
            if name in self.options.limits() and name not in found:
                raise UserError(
                    f"No reply of --reference is {what}, so {name} cannot be judged. Leave it out."
                )
        if self.task is None and self.prompts:
            self.task = _replies_task(self.options, inputs.prompts, self.dense_replies)
        result = self.result(model, names, self.dense_replies)
        self.reference = model
        return result

    def result(self, model: Any, names: dict[str, Any], replies: list[Reply] | None = None) -> dict[str, Any]:
        log.info("Evaluating %s.", label(names))
        inputs = self.inputs[names["model"]]
        result: dict[str, Any] = {"intervals": {}} | self._text_figures(model, inputs)
        if self.prompts:
            replies = replies or self._replies(model, inputs)
            values, intervals = judge(self.prompts, replies, self.dense_replies)
            result |= values | {"replies": side_by_side(self.prompts, replies, self.dense_replies)}
            result["intervals"] |= intervals
        if self.harness:
            result["harness"], intervals = self.harness.run(model, inputs.tokenizer)
            result["intervals"] |= intervals
        return names | result | {"dtype": str(model.dtype).removeprefix("torch.")}

    def protocol(self) -> dict[str, Any]:
        options, protocol = self.options, dict(self.task.protocol if self.task else {})
        if self.prompts:
            protocol |= {"prompt_data": list(options.prompts), "prompts": len(self.prompts)}
            protocol |= {
                "reply_tokens": options.reply_tokens,
                "chat_template": bool(self.tokenizer.chat_template),
            }
        return protocol | ({"harness_limit": options.harness_limit} if self.harness else {})

    def warnings(self, result: dict[str, Any]) -> list[str]:
        found = [
            small_test_warning(result["tokens"], result["windows"]) if self.options.scores_data else None
        ]
        if 0 < len(self.prompts) < FEW_PROMPTS:
            found.append(f"Rates over {len(self.prompts)} prompts are rough. Use at least {FEW_PROMPTS}.")
        if self.dense_replies and sum(reply.stopped for reply in self.dense_replies) < len(self.prompts) / 2:
            found.append(
                "Most dense replies were cut off too, so stop_rate says little. Raise --reply-tokens."
            )
        return [warning for warning in found if warning]

    def _text_figures(self, model: Any, inputs: _Inputs) -> dict[str, Any]:
        if (task := inputs.own_task if inputs.foreign else self.task) is None:
            return {}
        if inputs.foreign:
            figures = text_figures(task := task.fitted(model), task.score(model), inputs.tokenizer)
            for mapping in (figures, figures["intervals"]):
                for name in _PER_TOKEN:
                    mapping.pop(name, None)
            return figures
        task = task.fitted(model, self.reference)
        score = task.score(model, self.reference)
        figures = text_figures(task, score, inputs.tokenizer, self.dense_windows)
        if self.options.reference and self.reference is None:
            self.dense_windows = score.by_window
        return figures

    def _replies(self, model: Any, inputs: _Inputs) -> list[Reply]:
        return generate_replies(model, inputs.tokenizer, inputs.prompts, self.options.reply_tokens)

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


def _replies_task(options: EvalOptions, prompts: list[list[int]], replies: list[Reply]) -> Task | None:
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


def _failures(results: list[dict[str, Any]], limits: dict[str, float]) -> Iterator[str]:
    """Baselines are there for comparison, so they fail nothing."""
    for result in (result for result in results if "baseline" not in result):
        for name, limit in limits.items():
            if (value := result.get(name)) is None:
                if result is results[0]:
                    yield f"{label(result)}: {name} could not be measured"
            elif name in HIGHER_IS_BETTER:
                if value < limit:
                    yield f"{label(result)}: {name} {value:.6g} is below {limit:g}"
            elif value > limit:
                yield f"{label(result)}: {name} {value:.6g} is above {limit:g}"
            elif name == "length_ratio" and value < 1 / limit:
                yield f"{label(result)}: {name} {value:.6g} is below 1/{limit:g}"
