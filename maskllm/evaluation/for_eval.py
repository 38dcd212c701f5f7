"""The `eval` command's work: put the same text, prompts and tasks to each model, and decide."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import torch

from maskllm.config.engine import EngineOptions
from maskllm.config.evaluate import HIGHER_IS_BETTER, EvalOptions
from maskllm.errors import UserError
from maskllm.evaluation.candidates import Candidate, candidates, looks_dense, running
from maskllm.evaluation.comparison import Comparison, ModelRow
from maskllm.evaluation.harness import Harness
from maskllm.evaluation.judge import require_judge
from maskllm.evaluation.learned import was_taught, were_learned
from maskllm.evaluation.model_inputs import model_inputs, read_requests
from maskllm.evaluation.pairs import conversations_of
from maskllm.evaluation.passages import Passage, Task, passage_task
from maskllm.evaluation.rounding import baseline_rounding, rounded
from maskllm.evaluation.uncertainty import FEW_PROMPTS, small_test_warning
from maskllm.inference.engines import open_engine, takes_vllm
from maskllm.inference.http_engine import OverHttp, is_server
from maskllm.inference.replies import Prompt, Reply
from maskllm.inference.transformers_engine import InMemory
from maskllm.model.layers import prunable_layers
from maskllm.model.loading import max_positions, pick_device
from maskllm.model.placement import fits, goes_by_blocks
from maskllm.report.decision import TAUGHT, Decision

log = logging.getLogger(__name__)

REPLY_TOKENS = 512
SAMPLE = 200  # prompts, where nothing is decided; and of the dense replies, those that are scored as text
# They mean nothing beside the same figures in another vocabulary.
_PER_TOKEN = ("perplexity", "loss", "adjusted_perplexity", "last_token_accuracy", "perplexity_ratio")


@dataclass(frozen=True)
class Evaluation:
    protocol: dict[str, Any]
    dense: ModelRow | None
    rows: list[ModelRow]  # --model's first, then those of --compare and --baselines
    decision: Decision | None  # if there is a reference
    to_label: list[Prompt]  # the requests whose labels would settle it
    failures: list[str]  # the thresholds that --model missed
    warnings: list[str]


def evaluate(options: EvalOptions) -> Evaluation:
    """Bad input is refused before the first model is scored."""
    options.check_command(is_server)
    work = _Work(options)
    work.ask_engines()
    fp8 = work.run_models()
    comparison, first, decision = work.comparison, work.rows[0], None
    if comparison.dense:
        decision = comparison.decide(first, fp8, options.scores_data, work.doubts)
        decision = replace(decision, reasons=[*decision.reasons, *work.caveats])
    for row in work.all_rows:
        row.examples = comparison.side_by_side(row) if row.replies else []
    wanted = comparison.to_label(decision) if decision else []
    failures = list(_failures(first, options.limits()))
    return Evaluation(
        work.protocol(), comparison.dense, work.rows, decision, wanted, failures, work.warnings()
    )


class _Work:
    def __init__(self, options: EvalOptions) -> None:
        self.options, self.reply_tokens = options, options.reply_tokens or REPLY_TOKENS
        self.device, self.rows = pick_device(options), [ModelRow(each) for each in candidates(options)]
        dense = ModelRow(Candidate(options.reference)) if options.reference else None
        self.comparison, self.all_rows = Comparison(options, dense), [*filter(None, [dense]), *self.rows]
        most = options.max_prompts or (None if dense else SAMPLE)
        prompts = read_requests(options, most) if options.prompts else []
        if "exact_match" in options.limits() and all(prompt.answer is None for prompt in prompts):
            raise UserError("No record of --prompts holds an answer, so exact_match has nothing to compare.")
        names = [options.model, *(row.candidate.model for row in self.all_rows)]
        self.inputs = model_inputs(options, [name for name in names if not is_server(name)], prompts)
        self.doubts: list[str] = []  # they withhold a pass
        self.caveats = [TAUGHT] * (not is_server(options.model) and was_taught([options.mask, options.model]))
        if len(prompts) == options.max_prompts:
            self.caveats.append(
                "--max-prompts took the first prompts, which are a fair sample only if shuffled."
            )
        self.comparison.prompts = (
            self.inputs[options.model].prompts if options.model in self.inputs else prompts
        )
        if dense and prompts and options.model in self.inputs:
            self._leave_out_learned()
        self.comparison.conversations = conversations_of(self.comparison.prompts)
        self.harness = Harness(options.harness, options.harness_limit) if options.harness else None
        self.task = self.inputs[options.model].task if options.model in self.inputs else None
        for name in filter(is_server, dict.fromkeys(names)):
            OverHttp(name).close()  # one that is down is found now
        require_judge(options)

    def ask_engines(self) -> None:
        """Servers and vLLM answer first, while no other model is on the GPU."""
        for row in self.all_rows if self.comparison.prompts else ():
            if is_server(name := row.candidate.model):
                log.info("Asking %s.", name)
                with closing(OverHttp(name)) as server:
                    self._add_replies(row, server(self.comparison.prompts, self.reply_tokens), "server")
            elif self._takes_vllm(row):
                log.info("%s answers through vLLM.", name)
                inputs = self.inputs[name]
                context = max(len(prompt.ids) for prompt in inputs.prompts) + self.reply_tokens
                context = min(context, max_positions(inputs.config) or context)
                own = self.options.section(EngineOptions, model=name)
                with closing(open_engine(own, context, len(inputs.prompts))) as engine:
                    self._add_replies(row, engine(inputs.prompts, self.reply_tokens), engine.name)

    def run_models(self) -> ModelRow | None:
        """Each local model in turn, beside the reference. Returns the row of dense FP8, if there is one."""
        dense, reference = self.comparison.dense, None
        fp8 = next((row for row in self.rows if row.candidate.baseline == "fp8"), None)

        def fill(row: ModelRow) -> None:  # a function, so that each model is freed before the next
            with running(self.options, row.candidate, self.device) as (model, row.method):
                self._fill(row, model, reference)

        with ExitStack() as stack:
            if dense and dense.candidate.model in self.inputs:
                reference, _ = stack.enter_context(running(self.options, dense.candidate, self.device))
                self._fill(dense, reference, None)
                if not fp8 and self.comparison.wants_noise_floor() and looks_dense(reference):
                    fp8 = ModelRow(replace(dense.candidate, baseline="fp8"))
                    with rounded(layers := prunable_layers(reference), baseline_rounding("fp8", layers)):
                        self._answer(fp8, reference)
                if not (self.task and (goes_by_blocks(reference) or fits(reference, self.device))):
                    stack.close()  # the others need its room more: they write too, and are often several
                    again = running(self.options, dense.candidate, self.device, by_blocks=True)
                    reference = stack.enter_context(again)[0] if self.task else None
            for row in self.rows:
                if row.candidate.model in self.inputs and (not row.replies or self.task or self.harness):
                    fill(row)
        return fp8

    def protocol(self) -> dict[str, Any]:
        options, protocol = self.options, dict(self.task.protocol if self.task else {})
        if prompts := self.comparison.prompts:
            templated = options.model not in self.inputs or self.inputs[options.model].tokenizer.chat_template
            protocol |= {"prompt_data": list(options.prompts), "prompts": len(prompts)}
            protocol |= {"reply_tokens": self.reply_tokens, "chat_template": bool(templated)}
        return protocol | ({"harness_limit": options.harness_limit} if self.harness else {})

    def warnings(self) -> list[str]:
        dense, count, found = self.comparison.dense, len(self.comparison.prompts), []
        if self.options.scores_data:
            found.append(small_test_warning([window.tokens for window in self.rows[0].windows]))
        if 0 < count < FEW_PROMPTS:
            found.append(f"Rates over {count} prompts are rough. Use at least {FEW_PROMPTS}.")
        if dense and dense.figures.values.get("stop_rate", 1) < 0.5:
            found.append(
                "Most dense replies were cut off too, so stop_rate says little. Raise --reply-tokens."
            )
        return [warning for warning in found if warning]

    def _leave_out_learned(self) -> None:
        options, own = self.options, self.inputs[self.options.model]
        learned = were_learned(own.prompts, own.tokenizer, [options.mask, options.model])
        if learned is None:
            self.caveats.append(
                "The run that made this model was not found, so nothing checked that it did not learn from "
                "these prompts."
            )
        elif 2 * sum(learned) > len(learned):
            refusal = f"The model's run learned from {sum(learned):,} of these {len(learned):,} prompts"
            self.doubts.append(f"{refusal}, so they would flatter it. Give prompts that it has not seen.")
            if options.margin:
                raise UserError(self.doubts[0])
        elif any(learned):
            fresh = [not each for each in learned]
            self.inputs = {
                n: x._replace(prompts=list(compress(x.prompts, fresh))) for n, x in self.inputs.items()
            }
            self.comparison.prompts = self.inputs[options.model].prompts
            self.caveats.append(f"{sum(learned):,} prompts were left out, since the run learned from them.")

    def _takes_vllm(self, row: ModelRow) -> bool:
        """--model and --reference take one engine, since two would disagree a little by themselves."""
        pair = [x for x in (self.comparison.dense, self.rows[0]) if x and x.candidate.model in self.inputs]
        return all(
            not (each.mask_name or each.baseline)
            and takes_vllm(self.options.section(EngineOptions, model=each.model), self.device)
            for each in (x.candidate for x in (row, *pair))
        )

    def _answer(self, row: ModelRow, model: Any) -> None:
        inputs = self.inputs[row.candidate.model]
        engine = InMemory(model, inputs.tokenizer)
        self._add_replies(row, engine(inputs.prompts, self.reply_tokens), engine.name)

    def _add_replies(self, row: ModelRow, replies: Sequence[Reply], engine: str) -> None:
        if all(reply.error for reply in replies):
            raise UserError(f"Every request to {row.candidate.model} failed: {replies[0].error}")
        row.engine = engine
        self.comparison.add_replies(row, replies)
        if row is not self.comparison.dense:
            return
        for earlier in (each for each in self.rows if each.replies):  # a server may have answered first
            self.comparison.add_replies(earlier, earlier.replies)
        for name, what in (("valid_json", "JSON"), ("valid_tool_calls", "a tool call")):
            if name in self.options.limits() and name not in row.figures.values:
                raise UserError(
                    f"No reply of --reference is {what}, so {name} cannot be judged. Leave it out."
                )

    def _fill(self, row: ModelRow, model: Any, reference: Any) -> None:
        log.info("Evaluating %s.", row.candidate.label())
        inputs, row.dtype = self.inputs[row.candidate.model], str(model.dtype).removeprefix("torch.")
        if inputs.prompts and not row.replies:
            self._answer(row, model)
        if row is self.comparison.dense and not self.task and self.options.model in self.inputs:
            self.task = _replies_task(self.options, inputs.prompts, row.replies)
        if task := inputs.task if inputs.foreign else self.task:
            reference = None if inputs.foreign else reference
            self.comparison.add_text(row, task.fitted(model, reference), model, inputs.tokenizer, reference)
            for name in _PER_TOKEN if inputs.foreign else ():
                row.figures.values.pop(name, None)
                row.figures.intervals.pop(name, None)
        if self.harness:
            row.harness = self.harness.run(model, inputs.tokenizer)


def _replies_task(options: EvalOptions, prompts: Sequence[Prompt], replies: Sequence[Reply]) -> Task | None:
    """With prompts and no data, the text to score is what the dense model wrote."""
    pairs = list(zip(prompts, replies, strict=True))[:SAMPLE]
    rows = [
        (torch.tensor([*prompt.ids, *reply.ids]), len(prompt.ids)) for prompt, reply in pairs if reply.ids
    ]
    protocol = {"task": "replies", "data": list(options.prompts), "scored": "the dense model's replies"}
    return passage_task(protocol, [Passage(ids, ids, first) for ids, first in rows]) if rows else None


def _failures(row: ModelRow, limits: dict[str, float]) -> Iterator[str]:
    for name, limit in limits.items():
        what = f"{row.candidate.label()}: {name}"
        if (value := row.figures.values.get(name)) is None:
            yield f"{what} could not be measured"
        elif name in HIGHER_IS_BETTER:
            if value < limit:
                yield f"{what} {value:.6g} is below {limit:g}"
        elif value > limit:
            yield f"{what} {value:.6g} is above {limit:g}"
        elif name == "length_ratio" and value < 1 / limit:
            yield f"{what} {value:.6g} is below 1/{limit:g}"
