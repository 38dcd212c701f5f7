"""Options for the engine that gets replies from a model."""

from dataclasses import dataclass

from maskllm.config.common import ModelOptions, TensorParallelOptions
from maskllm.config.schema import option


@dataclass(frozen=True, kw_only=True)
class EngineOptions(TensorParallelOptions, ModelOptions):
    engine: str = option(
        "auto",
        "What generates text. auto takes vLLM on a GPU if it is installed, and transformers elsewhere.",
        choices=("auto", "vllm", "transformers"),
    )
