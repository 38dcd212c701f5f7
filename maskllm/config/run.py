"""Options for a whole run."""

from dataclasses import dataclass

from maskllm.config.cluster import JobOptions
from maskllm.config.common import OutputOptions
from maskllm.config.data import DataOptions
from maskllm.config.decision import DecisionOptions
from maskllm.config.generate import MixOptions
from maskllm.config.learn import LearnOptions
from maskllm.config.retrieval import IndexOptions, SearchOptions
from maskllm.config.schema import option


@dataclass(frozen=True, kw_only=True)
class RunOptions(
    DecisionOptions,
    JobOptions,
    SearchOptions,
    IndexOptions,
    MixOptions,
    LearnOptions,
    DataOptions,
    OutputOptions,
):
    """What `maskllm run`, `maskllm learn` and `maskllm.run` take."""

    max_hours: float | None = option(
        None,
        "After --steps, go on in rounds until the validation split meets --margin, or these hours are spent.",
        above=0,
    )
