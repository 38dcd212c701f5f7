"""Options for deciding whether a sparse model answers as well as the dense one."""

import math
import re
from dataclasses import dataclass

from maskllm.config.schema import Options, option
from maskllm.errors import UserError

DEFAULT_MARGIN = 1.0
POWER = 6.18  # (z(0.95) + z(0.80))²: a test at 5 % that passes an equal model four times in five
TYPICAL_FLIPS = 0.05  # the share of examples that just one of the two models gets right


def examples_needed(margin: float | None) -> int:
    """How many examples usually let a model that is as good as the dense one pass at `margin` points."""
    return math.ceil(POWER * TYPICAL_FLIPS / ((margin or DEFAULT_MARGIN) / 100) ** 2)


@dataclass(frozen=True, kw_only=True)
class DecisionOptions(Options):
    margin: float | None = option(
        None,
        "The loss of score, in percentage points, that still passes: 1 unless given. If it is given, eval "
        "exits with 1 on anything but a pass.",
        minimum=0.01,
        maximum=50,
    )
    answer: str = option(
        "", "A regular expression. Its last match in a reply, or that match's group, is the answer."
    )
    scorer: str = option("", "FILE.py:FUNCTION, which scores a record and a reply from 0 to 1.")
    judge: str = option("", "The URL of an OpenAI-compatible server whose model compares free-text replies.")
    reply_tokens: int | None = option(
        None,
        "The most tokens in a judged reply. Default: 512; a run goes by its held-out answers.",
        minimum=1,
    )
    max_prompts: int | None = option(
        None, "Judge only the first so many prompts. Default: all for a decision, otherwise 200.", minimum=1
    )

    def check(self) -> None:
        super().check()
        try:
            re.compile(self.answer)
        except re.error as error:
            raise UserError(f"--answer is not a regular expression ({error}). Repair it.") from error
        if self.scorer and not re.fullmatch(r".+\.py:\w+", self.scorer):
            raise UserError(f"--scorer {self.scorer} names no function. Write it as FILE.py:FUNCTION.")
        if self.scorer and (self.answer or self.judge):
            raise UserError("--scorer scores every reply by itself. Leave out --answer and --judge.")
