"""Options for timing a model."""

from dataclasses import dataclass

from maskllm.config.schema import Options, option


@dataclass(frozen=True, kw_only=True)
class BenchOptions(Options):
    batch_sizes: tuple[int, ...] = option((1, 16, 64), "The batch sizes to time.", minimum=1, maximum=4096)
    context: int = option(256, "How many tokens each sequence holds when a step is timed.", minimum=2)
    update_report: str = option(
        "", "A run's folder. Its report gets these speeds in place of the benchmark's."
    )
