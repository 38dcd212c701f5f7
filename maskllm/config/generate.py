"""Options for text that the model writes itself."""

from dataclasses import dataclass

from maskllm.config.common import SeedOptions
from maskllm.config.data import TextOptions, WindowOptions
from maskllm.config.engine import EngineOptions
from maskllm.config.evaluate import PromptOptions
from maskllm.config.schema import Options, option
from maskllm.errors import UserError


@dataclass(frozen=True, kw_only=True)
class GenerationOptions(TextOptions, WindowOptions, SeedOptions, EngineOptions, PromptOptions):
    """What the model writes, and what it writes with."""


@dataclass(frozen=True, kw_only=True)
class MixOptions(GenerationOptions):
    generated_share: float | None = option(
        None,
        "The share of training windows that the dense model writes itself; the rest come from --data. "
        "Default: 1 without --data, 0.5 with --data and --prompts, and otherwise 0.",
        minimum=0,
        maximum=1,
    )

    def check(self) -> None:
        super().check()
        if self.generated_share == 0 and self.prompts:
            raise UserError("--prompts are for generated text, and --generated-share is 0. Drop one of them.")
        if self.generated_share not in (None, 1) and not self.data:
            raise UserError("A --generated-share below 1 takes the rest from --data. Give that too.")

    @property
    def share(self) -> float:
        if self.generated_share is not None:
            return self.generated_share
        return 1.0 if not self.data else 0.5 if self.prompts else 0.0


@dataclass(frozen=True, kw_only=True)
class GenerateCommandOptions(Options):
    """`generate` alone gives these names this meaning, so `Config` does not inherit this section."""

    max_tokens: int | None = option(None, "Stop after the part that reaches this many tokens.", minimum=1)
    seq_len: int | None = option(None, "The most tokens to generate for one text, up to 1,024.", minimum=2)
    workers: int = option(1024, "The most GPUs to generate on.", minimum=1)
