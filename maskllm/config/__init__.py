"""The typed config: the flags, the YAML file and the reference page all come from these classes."""

from dataclasses import dataclass

from maskllm.config.bench import BenchOptions
from maskllm.config.evaluate import EvalOptions
from maskllm.config.export import ExportOptions
from maskllm.config.inspect import InspectOptions
from maskllm.config.plan import PlanOptions
from maskllm.config.prune import SensitivityOptions
from maskllm.config.retrieval import IndexPathOptions
from maskllm.config.run import RunOptions
from maskllm.config.serve import ChatOptions, ServeOptions


@dataclass(frozen=True, kw_only=True)
class Config(
    ChatOptions,
    InspectOptions,
    BenchOptions,
    PlanOptions,
    ServeOptions,
    EvalOptions,
    ExportOptions,
    SensitivityOptions,
    RunOptions,
    IndexPathOptions,
):
    """Every option, in one flat namespace. A function asks for the narrowest section that it needs."""
