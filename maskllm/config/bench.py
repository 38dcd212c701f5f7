"""Options for timing a model."""

from dataclasses import dataclass

from maskllm.config.schema import Options, option


@dataclass(frozen=True, kw_only=True)
class BenchOptions(Options):
    batch_sizes: tuple[int, ...] = option(
        (1, 16, 64), "The batch sizes to time: how many requests run at once.", minimum=1, maximum=4096
    )
    context: int = option(256, "Without --prompts: the tokens that each sequence holds.", minimum=2)
    update_report: str = option("", "A run's folder. Its report gets these speeds.")


@dataclass(frozen=True, kw_only=True)
class BenchCommandOptions(Options):
    """`bench` alone gives these names this meaning, so `Config` does not inherit this section."""

    prompts: tuple[str, ...] = option((), "Your requests, to time in vLLM beside dense FP8.")
    reference: str = option(
        "", "With --prompts: the dense model. Default: its shapes, with random weights. Experts need it."
    )
    reply_tokens: int | None = option(
        None, "With --prompts: the length of every reply. Default: that of the logged answer.", minimum=1
    )
