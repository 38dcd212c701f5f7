"""The commands. Each has a module of its name, with `main(config) -> Result`, imported only when it runs."""

from dataclasses import dataclass
from typing import Any

from maskllm.config.bench import BenchOptions
from maskllm.config.cluster import ClusterOptions, JobOptions
from maskllm.config.common import ModelOptions, OutputOptions
from maskllm.config.data import DataOptions, PrepareOptions, TextOptions, WindowOptions
from maskllm.config.evaluate import EvalOptions
from maskllm.config.export import ExportOptions
from maskllm.config.inspect import InspectOptions
from maskllm.config.learn import LearnOptions, PlanOptions
from maskllm.config.prune import PruneOptions, SensitivityOptions
from maskllm.config.schema import Option, Options, options_of
from maskllm.config.serve import ChatOptions, ServeOptions


@dataclass(frozen=True)
class Result:
    data: dict[str, Any]  # for --json
    text: str  # for people
    exit_code: int = 0


@dataclass(frozen=True)
class Command:
    summary: str
    example: str
    sections: tuple[type[Options], ...] = ()
    required: tuple[str, ...] = ()
    # Options that the sections bring along, and that mean nothing to this command.
    without: tuple[str, ...] = ()
    only: tuple[str, ...] = ()

    @property
    def options(self) -> dict[str, Option]:
        found = {name: spec for section in self.sections for name, spec in options_of(section).items()}
        return {
            name: spec
            for name, spec in found.items()
            if name in (self.only or found) and name not in self.without
        }


_LEARN = (ModelOptions, DataOptions, OutputOptions, LearnOptions, JobOptions)
_PLAN = (
    *("model", "trust_remote_code", "dtype", "gpus", "gpu_memory", "seq_len", "steps", "batch_size"),
    *("recipe", "loss", "state", "momentum", "saliency", "fresh_noise", "update_weights"),
    *("pattern", "keep_dense", "prune_only"),
    *("tensor_parallel", "micro_batch", "recompute", "compile"),
)

COMMANDS = {
    "run": Command(
        "Go from a model and text to an evaluated sparse model.",
        "--model HuggingFaceTB/SmolLM2-135M --data c4.jsonl.gz --steps 500 --out runs/smol",
        _LEARN,
        required=("model", "data", "out"),
        without=("method",),
    ),
    "prepare": Command(
        "Tokenise text into a token store.",
        "--model HuggingFaceTB/SmolLM2-135M --data 'c4/*.json.gz' --out tokens",
        (ModelOptions, TextOptions, WindowOptions, OutputOptions, PrepareOptions, JobOptions),
        required=("model", "data", "out"),
        without=("dtype", "device", "cpus_per_worker", "max_restarts", "wandb_project"),
    ),
    "prune": Command(
        "Make a mask in one shot.",
        "--model HuggingFaceTB/SmolLM2-135M --data tokens --method wanda --out runs/wanda",
        (ModelOptions, DataOptions, OutputOptions, PruneOptions, ClusterOptions),
        required=("model", "out"),
    ),
    "learn": Command(
        "Learn a mask.",
        "--model HuggingFaceTB/SmolLM2-135M --data tokens --steps 500 --out runs/smol",
        _LEARN,
        required=("model", "data", "out"),
        without=("method",),
    ),
    "export": Command(
        "Apply a mask, and write the model or the mask in another format.",
        "--model HuggingFaceTB/SmolLM2-135M --mask runs/smol/mask.safetensors --format packed --out packed",
        (ModelOptions, OutputOptions, ExportOptions, ClusterOptions),
        required=("model", "out"),
        without=("dtype", "device"),
    ),
    "eval": Command(
        "Score a model.",
        "--model runs/smol/model --task wikitext2 --data wiki.test.raw",
        (ModelOptions, EvalOptions, ClusterOptions),
        required=("model",),
    ),
    "inspect": Command(
        "Describe and verify a mask, model, token store or run, or compare two masks.",
        "runs/smol/mask.safetensors",
        (InspectOptions,),
        required=("paths",),
        without=("dtype", "device"),
    ),
    "sensitivity": Command(
        "Rank layers by what pruning each one costs.",
        "--model HuggingFaceTB/SmolLM2-135M --data tokens --out sensitivity",
        (ModelOptions, DataOptions, OutputOptions, SensitivityOptions, ClusterOptions),
        required=("model", "data"),
        without=("update_weights",),
    ),
    "plan": Command(
        "Say what fits on your GPUs, and what it will cost.",
        "--model meta-llama/Llama-2-7b-hf --gpus 1 --gpu-memory 80",
        (ModelOptions, PlanOptions, WindowOptions, LearnOptions),
        required=("model",),
        only=_PLAN,
    ),
    "bench": Command(
        "Time a sparse model against its dense form.",
        "--model packed",
        (ModelOptions, BenchOptions, ClusterOptions),
        required=("model",),
    ),
    "serve": Command(
        "Serve a model over HTTP.",
        "--model packed --port 8000",
        (ServeOptions, ClusterOptions),
        required=("model",),
    ),
    "chat": Command("Talk to a server from the terminal.", "http://127.0.0.1:8000", (ChatOptions,), ("url",)),
    "doctor": Command("Say what is installed, and what is missing.", "--json"),
}
