"""Options for planning a run."""

from dataclasses import dataclass

from maskllm.config.schema import Options, option


@dataclass(frozen=True, kw_only=True)
class PlanOptions(Options):
    gpus: int = option(1, "The GPUs to plan for.", minimum=1)
    gpu_memory: float = option(80.0, "The memory of each GPU in GB, as it is sold.", above=0)
    gpu_price: float | None = option(
        None,
        "The price of one GPU hour, in any currency. Adds the run's cost, and when it pays back.",
        above=0,
    )
