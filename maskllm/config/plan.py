"""Options for planning a run."""

from dataclasses import dataclass

from maskllm.config.schema import Options, option

PROMPT_TOKENS, REPLY_TOKENS = 256, 256  # of a request, where nothing better is known


@dataclass(frozen=True, kw_only=True)
class PlanOptions(Options):
    gpus: int = option(1, "The GPUs to plan for.", minimum=1)
    gpu_memory: float = option(80.0, "The memory of each GPU in GB, as it is sold.", above=0)
    gpu_price: float | None = option(
        None,
        "The price of one GPU hour, in any currency. Adds the run's cost, and when it pays back.",
        above=0,
    )
    prompt_tokens: int = option(
        PROMPT_TOKENS, "The mean length of your prompts, less an opening that all share.", minimum=1
    )


@dataclass(frozen=True, kw_only=True)
class PlanCommandOptions(Options):
    """`plan` alone gives this name this meaning, so `Config` does not inherit this section."""

    reply_tokens: int | None = option(
        None, f"The mean length of your replies. Default: {REPLY_TOKENS}.", minimum=1
    )
