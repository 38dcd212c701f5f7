"""The comparison that a run ends with: the sparse model beside the dense one and its quantised forms."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from maskllm.data import Samples
from maskllm.evaluation.candidates import Candidate, looks_dense
from maskllm.evaluation.comparison import Comparison, ModelRow
from maskllm.evaluation.passages import samples_task
from maskllm.evaluation.rounding import Rounding, baseline_rounding, packed_rounding, rounded
from maskllm.evaluation.uncertainty import small_test_warning
from maskllm.inference.prompts import held_out_prompts
from maskllm.inference.replies import generate_replies
from maskllm.model.layers import Layer, prunable_layers
from maskllm.model.loading import max_positions
from maskllm.model.placement import goes_by_blocks
from maskllm.model.precision import fast_dtype
from maskllm.model.weight_format import WeightFormat
from maskllm.report.verdict import BASELINES, ServingChoice

log = logging.getLogger(__name__)

# Prompts, and tokens in a reply. A GPU answers all at once, and its time goes by the tokens alone.
REPLIES = {"cpu": (8, 48), "cuda": (32, 128)}
LONGEST_PROMPT = 896  # tokens; with the reply, 32 of these are one batch


class RunComparison:
    """Give it the dense model and then the sparse one. They may be one object, pruned in between."""

    def __init__(self, test: Samples, windows: int, tokenizer: Any) -> None:
        self.test, self.tokenizer, self.task = test, tokenizer, samples_task({}, test, windows)
        self.dense, self.sparse = ModelRow(Candidate("dense"), "16 bits"), ModelRow(Candidate("learned"))
        self.comparison = Comparison([], self.dense)
        self.rows: dict[str, tuple[ModelRow, int]] = {}  # by format, with the bytes of its weights

    def add_dense(self, model: Any) -> None:
        count, tokens = REPLIES.get(model.device.type, REPLIES["cuda"])
        positions = max_positions(model.config) or LONGEST_PROMPT + tokens
        self._reply_tokens = min(tokens, positions // 2)
        longest = min(LONGEST_PROMPT, positions - self._reply_tokens)
        # Replies need causal attention. Each of their tokens would also copy a large model to the GPU anew.
        self._too_large = goes_by_blocks(model)
        count *= not (self.test.prompted or self._too_large)
        self._prompts = held_out_prompts(self.test, self.tokenizer, count, longest)
        self.comparison.prompts = [prompt for prompt, _ in self._prompts]
        layers = prunable_layers(model)
        with fast_dtype(model):
            self._score(model, "dense", self.dense)
            for name in BASELINES if looks_dense(model) else ():
                self._score_rounded(model, name, layers, baseline_rounding(name, layers))
            self._answer(model, self.dense)

    def add_sparse(self, model: Any, packed: Sequence[Layer], formats: Sequence[WeightFormat]) -> None:
        """`packed` are the layers that a packed export would pack. With none, the model stays as it is.

        The first of `formats` is the one that the mask was learned for, and the one whose replies are judged.
        """
        with fast_dtype(model):
            if not packed:
                self._score(
                    model, "hf", ModelRow(Candidate("hf"), "zeros in place; no kernel speeds up this pattern")
                )
            for format in formats if packed else ():
                self._score_rounded(model, format.name, packed, packed_rounding(format))
            with rounded(packed, packed_rounding(formats[0])) if formats[0].rounds else nullcontext():
                self._answer(model, self.sparse)

    def report_fields(self) -> dict[str, Any]:
        choices = [
            ServingChoice(
                format=format,
                method=row.method,
                perplexity=row.figures.values["perplexity"],
                ratio=row.figures.values.get("perplexity_ratio", 1.0),
                ratio_interval=list(row.figures.intervals.get("perplexity_ratio", ())),
                bytes=size,
            )
            for format, (row, size) in self.rows.items()
        ]
        sources = {
            source: {
                format: row.sources[source].values["perplexity"] for format, (row, _) in self.rows.items()
            }
            for source in self.dense.sources
        }
        fields = {"choices": choices, "sources": sources, "test_tokens": self.dense.figures.values["tokens"]}
        if not self._prompts:
            return fields
        figures = self.sparse.figures.values
        return fields | {
            "reply_figures": {
                "dense": {x: self.dense.figures.values[x] for x in figures},
                "learned": figures,
            },
            "replies": self.comparison.side_by_side(self.sparse),
            "reply_tokens": self._reply_tokens,
        }

    def warnings(self) -> list[str]:
        found = [small_test_warning([window.tokens for window in self.dense.windows])]
        if self.test.prompted:
            found.append(
                "Only targets were scored, after prompts that attend both ways. No replies were judged: "
                "`maskllm serve` and `eval --prompts` read prompts from left to right."
            )
        elif self._too_large:
            found.append(
                "The model is larger than one GPU, so no replies were judged. Serve it, and read some."
            )
        elif self.tokenizer.chat_template and not any(prompt.has_end for prompt, _ in self._prompts):
            found.append("The test split has no chats, so judge this model's answers with `eval --prompts`.")
        return [warning for warning in found if warning]

    def _answer(self, model: Any, row: ModelRow) -> None:
        if prompts := [ids for _, ids in self._prompts]:
            self.comparison.add_replies(
                row, generate_replies(model, self.tokenizer, prompts, self._reply_tokens)
            )

    def _score_rounded(self, model: Any, format: str, layers: Sequence[Layer], rounding: Rounding) -> None:
        saved_bits = sum(layer.weight.numel() for layer in layers) * (16 - rounding.bits_per_weight)
        with rounded(layers, rounding) if format != "packed" else nullcontext():
            self._score(model, format, ModelRow(Candidate(format), rounding.method), int(saved_bits / 8))

    def _score(self, model: Any, format: str, row: ModelRow, saved_bytes: int = 0) -> None:
        self.comparison.add_text(row, self.task, model)
        self.rows[format] = row, 2 * model.num_parameters() - saved_bytes
        log.info("Test perplexity (%s): %.2f", format, row.figures.values["perplexity"])
