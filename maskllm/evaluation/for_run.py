"""The comparison that a run ends with: the sparse model beside the dense one and its quantised forms."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from maskllm.config.decision import DecisionOptions
from maskllm.config.evaluate import REPLY_FIGURES
from maskllm.config.settled import Settled
from maskllm.data import Splits
from maskllm.evaluation.candidates import Candidate, looks_dense
from maskllm.evaluation.comparison import Comparison, ModelRow
from maskllm.evaluation.grading import Grader, as_lines
from maskllm.evaluation.held_out import run_prompts
from maskllm.evaluation.judge import require_judge
from maskllm.evaluation.passages import samples_task
from maskllm.evaluation.rounding import Rounding, baseline_rounding, export_rounding, rounded
from maskllm.evaluation.uncertainty import small_test_warning
from maskllm.inference.transformers_engine import InMemory
from maskllm.model.layers import Layer, prunable_layers
from maskllm.model.precision import fast_dtype
from maskllm.packed.choice import LayerFormats
from maskllm.report.decision import TAUGHT, Decision
from maskllm.report.verdict import BASELINES, ServingChoice

log = logging.getLogger(__name__)

TO_LABEL, HELD_OUT = "to-label.private.jsonl", "held-out.private.jsonl"
NOT_DENSE = "--model was pruned or quantised already. Judge against its dense form, with `maskllm eval`."


def check_judging(options: DecisionOptions) -> None:
    """Refuse a scorer that does not load and a judge that is down, before anything is learned."""
    Grader(options)
    require_judge(options)


class RunComparison:
    """Give it the dense model and then the sparse one. They may be one object, pruned in between."""

    def __init__(self, config: Settled, splits: Splits, tokenizer: Any) -> None:
        self.config, self.splits, self.tokenizer = config, splits, tokenizer
        self.task = samples_task({}, splits.test, config.eval_windows)
        self.dense, self.sparse = ModelRow(Candidate("dense"), "16 bits"), ModelRow(Candidate("learned"))
        self.comparison = Comparison(config, self.dense)
        self.rows: dict[str, ModelRow] = {}  # by format
        self.choices: list[ServingChoice] = []
        self._reply_tokens = 0

    def add_dense(self, model: Any) -> None:
        if not self.splits.test.traits.prompted:  # replies need causal attention
            found = run_prompts(self.config, self.splits, model, self.tokenizer)
            self.comparison.prompts, self.comparison.conversations, self._reply_tokens = found
        layers = prunable_layers(model)
        with fast_dtype(model):
            self._add(model, "dense", self.dense)
            for name in BASELINES if looks_dense(model) else ():
                self._add(model, name, ModelRow(Candidate(name)), layers, baseline_rounding(name, layers))

    def add_sparse(self, model: Any, exports: Sequence[LayerFormats]) -> None:
        """With no packed `exports`, the model stays as it is.

        The first is the one that will be served, and the one whose replies are judged.
        """
        with fast_dtype(model):
            if not exports:
                self.sparse.method = "zeros in place; no kernel speeds up this pattern"
                self._add(model, "hf", self.sparse)
            for export in exports:
                row = self.sparse if export is exports[0] else ModelRow(Candidate(export.format.name))
                self._add(model, export.format.name, row, *export_rounding(export))

    def decide(self, taught: bool, doubts: Sequence[str] = ()) -> Decision:
        """`taught` says that the run learned from labels or from the text's next token."""
        if "fp8" not in self.rows:
            doubts = [*doubts, NOT_DENSE]
        decision = self.comparison.decide(self.sparse, self.rows.get("fp8"), True, doubts)
        more = [TAUGHT] * taught
        if self.private_files(decision):
            more.insert(
                0,
                f"The prompts that differ are in {TO_LABEL}. Label them, and give that file and "
                f"{HELD_OUT} to `maskllm eval --prompts`.",
            )
        return replace(decision, reasons=[*decision.reasons, *more])

    def private_files(self, decision: Decision) -> dict[str, bytes]:
        """What the user needs to settle a decision by labelling."""
        wanted = [x for x in self.comparison.to_label(decision) if x.content]
        lists = {TO_LABEL: wanted, HELD_OUT: [x for x in self.comparison.prompts if x.content]}
        return {name: as_lines(own) for name, own in lists.items() if wanted}

    def report_fields(self) -> dict[str, Any]:
        sources = {
            source: {format: row.sources[source].values["perplexity"] for format, row in self.rows.items()}
            for source in self.dense.sources
        }
        fields = {
            "choices": self.choices,
            "sources": sources,
            "test_tokens": self.dense.figures.values["tokens"],
        }
        if not self.sparse.replies:
            return fields
        both = {"dense": self.dense.figures.values, "learned": self.sparse.figures.values}
        return fields | {
            "reply_figures": {
                key: {x: own[x] for x in REPLY_FIGURES if x in own} for key, own in both.items()
            },
            "replies": self.comparison.side_by_side(self.sparse),
            "reply_tokens": self._reply_tokens,
        }

    def warnings(self) -> list[str]:
        on_task = any(pair.metric for pair in self.comparison.pairs)
        tiny = small_test_warning([window.tokens for window in self.dense.windows])
        found = [f"For perplexity: {tiny}" if tiny and on_task else tiny]
        if self.splits.test.traits.prompted:
            found.append(
                "Only targets were scored, after prompts that attend both ways. No replies were judged: "
                "`maskllm serve` and `eval --prompts` read prompts from left to right."
            )
        elif self.tokenizer.chat_template and not any(prompt.has_end for prompt in self.comparison.prompts):
            found.append("The test split has no chats, so judge this model's answers with `eval --prompts`.")
        return [warning for warning in found if warning]

    def _add(
        self,
        model: Any,
        format: str,
        row: ModelRow,
        layers: Sequence[Layer] = (),
        rounding: Rounding | None = None,
    ) -> None:
        """Score the model with `layers` rounded. It writes replies only if the decision uses them."""
        comparison, size = self.comparison, 2 * model.num_parameters()
        if rounding:
            row.method, weights = rounding.method, sum(layer.weight.numel() for layer in layers)
            size -= int(weights * (16 - rounding.bits_per_weight) / 8)
        answers = comparison.wants_noise_floor() if format == "fp8" else row in (self.dense, self.sparse)
        with rounded(layers, rounding) if rounding else nullcontext():
            comparison.add_text(row, self.task, model)
            if answers and comparison.prompts:
                engine = InMemory(model, self.tokenizer, alone=True)
                comparison.add_replies(row, engine(comparison.prompts, self._reply_tokens))
        self.rows[format], values = row, row.figures.values
        log.info("Perplexity (%s): %.2f", format, values["perplexity"])
        self.choices.append(
            ServingChoice(
                format=format,
                method=row.method,
                perplexity=values["perplexity"],
                ratio=values.get("perplexity_ratio", 1.0),
                ratio_interval=list(row.figures.intervals.get("perplexity_ratio", ())),
                bytes=size,
            )
        )
