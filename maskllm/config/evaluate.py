"""Options for evaluation."""

import math
from dataclasses import dataclass

from maskllm.config.common import MaskOptions, ModelOptions
from maskllm.config.data import TextOptions, WindowOptions
from maskllm.config.schema import option
from maskllm.errors import UserError

# For each figure that can have a threshold: whether more is better.
HIGHER_IS_BETTER = {"perplexity": False, "loss": False, "kl": False, "agreement": True, "accuracy": True}


@dataclass(frozen=True, kw_only=True)
class EvalOptions(TextOptions, WindowOptions, ModelOptions, MaskOptions):
    task: str = option(
        "perplexity",
        "What to score: your own text or chats, or a benchmark by its papers' protocol. With no --data, a "
        "benchmark comes from the hub.",
        choices=("perplexity", "wikitext2", "wikitext103", "c4", "lambada"),
    )
    stride: int | None = option(
        None, "Overlap the windows: each starts this many tokens after the last, and scores those.", minimum=1
    )
    compare: tuple[str, ...] = option((), "More models, or more masks for --model, to score in one table.")
    reference: str = option("", "The dense model, from which KL divergence and top-1 agreement are measured.")
    threshold: tuple[str, ...] = option(
        (),
        "Exit with 1 if a model is worse than this, as in `kl=0.1 agreement=0.9`. The figures are "
        f"{', '.join(HIGHER_IS_BETTER)}.",
    )

    def check(self) -> None:
        super().check()
        if self.stride and self.task == "lambada":
            raise UserError("LAMBADA scores each passage in one window. Leave out --stride.")
        for name in self.limits():
            if name in ("kl", "agreement") and not self.reference:
                raise UserError(f"A threshold on {name} needs a model to measure from. Add --reference.")
            if name == "accuracy" and self.task != "lambada":
                raise UserError("Only LAMBADA has an accuracy. Add --task lambada, or use another threshold.")

    def limits(self) -> dict[str, float]:
        limits = {}
        for entry in self.threshold:
            name, _, text = (part.strip() for part in entry.lower().partition("="))
            try:
                limit = float(text)
            except ValueError:
                limit = math.nan
            if name not in HIGHER_IS_BETTER or name in limits or not 0 <= limit < math.inf:
                raise UserError(
                    f"--threshold {entry!r} is not understood. Write NAME=NUMBER, as in kl=0.1, at most once "
                    f"for each of {', '.join(HIGHER_IS_BETTER)}."
                )
            if HIGHER_IS_BETTER[name] and limit > 1:
                raise UserError(f"--threshold {entry} can never be met. Give a share from 0 to 1, as in 0.9.")
            limits[name] = limit
        return limits
