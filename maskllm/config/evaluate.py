"""Options for evaluation."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from maskllm.config.common import MaskOptions
from maskllm.config.data import ObjectiveOptions, TextOptions, WindowOptions
from maskllm.config.decision import DecisionOptions
from maskllm.config.engine import EngineOptions
from maskllm.config.schema import Options, option
from maskllm.errors import UserError

# The figures that can have a threshold.
TEXT_FIGURES = ("perplexity", "loss", "bits_per_byte", "kl", "agreement", "accuracy")
REPLY_FIGURES = (
    *("loop_rate", "stop_rate", "reply_length", "length_ratio"),
    *("valid_json", "valid_tool_calls", "exact_match", "same_answer", "score"),
)
FIGURES = TEXT_FIGURES + REPLY_FIGURES
HIGHER_IS_BETTER = {"agreement", "accuracy", "stop_rate", "valid_json", "valid_tool_calls", "exact_match"}
HIGHER_IS_BETTER |= {"same_answer", "score"}
SHARES = HIGHER_IS_BETTER | {"loop_rate"}
_FROM_REFERENCE = {"kl", "agreement", "length_ratio", "valid_json", "valid_tool_calls", "same_answer"}


@dataclass(frozen=True, kw_only=True)
class PromptOptions(Options):
    prompts: tuple[str, ...] = option(
        (),
        "Prompts for the model to answer: chats, records with a prompt, or a text file with one a line.",
    )


@dataclass(frozen=True, kw_only=True)
class EvalOptions(
    DecisionOptions, TextOptions, WindowOptions, ObjectiveOptions, EngineOptions, PromptOptions, MaskOptions
):
    task: str = option(
        "perplexity",
        "What to score: your own text or chats, or a benchmark in the way that its papers do. With no "
        "--data, a benchmark comes from the hub.",
        choices=("perplexity", "wikitext2", "wikitext103", "c4", "lambada"),
    )
    stride: int | None = option(
        None, "Overlap the windows: each starts this many tokens after the last, and scores those.", minimum=1
    )
    reference: str = option(
        "", "The dense model, which --model is judged against. Either may be a server's URL that ends in /v1."
    )
    compare: tuple[str, ...] = option(
        (),
        "More models, or more masks for --model, to score in one table. A model with another vocabulary is "
        "compared by bits per byte.",
    )
    baselines: tuple[str, ...] = option(
        (), "Add a row for the dense model rounded to each of these formats.", choices=("fp8", "int4")
    )
    threshold: tuple[str, ...] = option(
        (),
        "Exit with 1 if --model is worse than this, as in `kl=0.5 loop_rate=0.1`. The figures are "
        f"{', '.join(FIGURES)}.",
    )
    private_out: str = option("", "The folder for prompts that need a label. Default: the working folder.")
    harness: tuple[str, ...] = option(
        (), "Tasks of lm-evaluation-harness to run on every row: their names, or YAML files."
    )
    harness_limit: int | None = option(None, "Use only so many examples of each harness task.", minimum=1)
    update_card: bool = option(False, "Write the results into the model card (README.md) of --model.")

    @property
    def scores_data(self) -> bool:
        """False where prompts or harness tasks are all that is asked for."""
        return bool(self.data) or self.task != "perplexity" or not (self.prompts or self.harness)

    def check(self) -> None:
        super().check()
        if self.objective != "causal" and (
            self.task != "perplexity" or self.stride or self.prompts or self.harness
        ):
            raise UserError(
                f"--objective {self.objective} scores --data. Leave out --task, --stride, --prompts and "
                "--harness, which read text from left to right."
            )
        if self.stride and self.task == "lambada":
            raise UserError("LAMBADA scores each passage in one window. Leave out --stride.")
        for name in self.limits():
            if name in _FROM_REFERENCE and not self.reference:
                raise UserError(f"A threshold on {name} needs the dense model. Add --reference.")
            if name in REPLY_FIGURES and not self.prompts:
                raise UserError(f"A threshold on {name} needs replies to judge. Add --prompts.")
            if name == ("exact_match" if self.scorer else "score"):
                raise UserError("The figure is score with --scorer, and else exact_match. Use that one.")
            if name == "accuracy" and self.task != "lambada":
                raise UserError("Only LAMBADA has an accuracy. Add --task lambada, or use another threshold.")
            if name in TEXT_FIGURES and not (self.scores_data or (self.prompts and self.reference)):
                raise UserError(f"A threshold on {name} needs text to score. Add --data.")

    def check_command(self, is_server: Callable[[str], bool]) -> None:
        """What `eval` alone refuses. A run shares some of these options, and has no --reference."""
        if (self.margin or self.judge) and not self.reference:
            raise UserError("A decision compares --model with the dense model. Add --reference.")
        if (self.answer or self.scorer or self.judge) and not self.prompts:
            raise UserError("--answer, --scorer and --judge need replies to judge. Add --prompts.")
        if self.engine == "vllm" and self.mask:
            raise UserError("vLLM cannot apply --mask. Give an export, or use --engine transformers.")
        if server := next(filter(is_server, (self.model, self.reference, *self.compare)), ""):
            needs_weights = (self.mask and is_server(self.model)) or (
                self.baselines and is_server(self.reference or self.model)
            )
            if needs_weights or self.scores_data or self.harness or self.limits().keys() & TEXT_FIGURES:
                raise UserError(
                    f"{server} is a server, which gives only replies. Give --prompts, and leave out what "
                    "needs its weights: --data, --task, --harness, --mask, --baselines, thresholds on text."
                )

    def limits(self) -> dict[str, float]:
        limits = {}
        for entry in self.threshold:
            name, _, text = (part.strip() for part in entry.lower().partition("="))
            try:
                limit = float(text)
            except ValueError:
                limit = math.nan
            if name not in FIGURES or name in limits or not 0 <= limit < math.inf:
                raise UserError(
                    f"--threshold {entry!r} is not understood. Write NAME=NUMBER, as in kl=0.1, at most once "
                    f"for each of {', '.join(FIGURES)}."
                )
            if name in SHARES and limit > 1:
                raise UserError(f"--threshold {entry} is out of range. Give a share from 0 to 1, as in 0.9.")
            if name == "length_ratio" and limit < 1:
                raise UserError(
                    f"--threshold {entry} limits longer and shorter replies alike. Give 1 or more."
                )
            limits[name] = limit
        return limits
