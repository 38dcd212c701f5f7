"""Options for the engine that gets replies from a model."""

from dataclasses import dataclass

from maskllm.config.common import ModelOptions, TensorParallelOptions
from maskllm.config.schema import option


@dataclass(frozen=True, kw_only=True)
class EngineOptions(TensorParallelOptions, ModelOptions):
    engine: str = option(
        "auto",
        "What runs the model. auto takes vLLM if it is installed; on a CPU, only to serve.",
        choices=("auto", "vllm", "transformers"),
    )
