"""The commands. Each has a module of its name, with `main(config) -> Result`, imported only when it runs."""

from dataclasses import dataclass, replace
from typing import Any

from maskllm.config.bench import BenchCommandOptions, BenchOptions
from maskllm.config.cluster import ClusterOptions, DoctorOptions, JobOptions
from maskllm.config.common import ModelOptions, OutputOptions, TensorParallelOptions
from maskllm.config.data import DataOptions, PrepareOptions, TextOptions, WindowOptions
from maskllm.config.evaluate import EvalOptions
from maskllm.config.export import ExportOptions
from maskllm.config.generate import GenerateCommandOptions, GenerationOptions
from maskllm.config.inspect import InspectOptions
from maskllm.config.learn import LearnOptions
from maskllm.config.plan import PlanCommandOptions, PlanOptions
from maskllm.config.prune import PruneOptions, SensitivityOptions
from maskllm.config.retrieval import (
    EmbedCommandOptions,
    IndexOptions,
    IndexPathOptions,
    SearchOptions,
    SelectCommandOptions,
)
from maskllm.config.run import RunOptions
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


_TRAINING_ONLY = ("cpus_per_worker", "max_restarts", "hang_minutes", "wandb_project")
_PLAN = (
    *("model", "trust_remote_code", "dtype", "gpus", "gpu_memory", "gpu_price"),
    *("seq_len", "steps", "batch_size", "block_windows", "eval_windows", "keep_checkpoints"),
    *("recipe", "loss", "state", "momentum", "saliency", "fresh_noise", "own_replies", "update_weights"),
    *("pattern", "keep_dense", "prune_only", "format", "dense_layers", "fp8_head"),
    *("prompt_tokens", "reply_tokens"),
    *("tensor_parallel", "micro_batch", "recompute", "compile"),
)

_RUN = Command(
    "Go from a model and text to an evaluated sparse model.",
    "--model HuggingFaceTB/SmolLM2-135M --data c4.jsonl.gz --steps 500 --out runs/smol",
    (RunOptions,),
    required=("model", "out"),
    without=("method",),
)

COMMANDS = {
    "run": _RUN,
    "generate": Command(
        "Have the dense model write text to learn from.",
        "--model HuggingFaceTB/SmolLM2-135M --max-tokens 16_000_000 --out text",
        (GenerationOptions, OutputOptions, JobOptions, GenerateCommandOptions),
        required=("model", "out", "max_tokens"),
        without=("data", *_TRAINING_ONLY),
    ),
    "prepare": Command(
        "Tokenise text into a token store.",
        "--model HuggingFaceTB/SmolLM2-135M --data 'c4/*.json.gz' --out tokens",
        (ModelOptions, TextOptions, WindowOptions, OutputOptions, PrepareOptions, JobOptions),
        required=("model", "data", "out"),
        without=("dtype", "device", *_TRAINING_ONLY),
    ),
    "index": Command(
        "Embed a corpus in chunks, so that text can be selected from it.",
        "--model HuggingFaceTB/SmolLM2-135M --data 'c4/*.json.gz' --out index",
        (ModelOptions, TextOptions, OutputOptions, IndexOptions, JobOptions, EmbedCommandOptions),
        required=("model", "data", "out"),
        without=("dtype", *_TRAINING_ONLY),
    ),
    "select": Command(
        "Pick the text of an indexed corpus that is most like a sample of your domain.",
        "--index index --like sample.txt --out selected",
        (
            *(ModelOptions, TextOptions, OutputOptions, IndexPathOptions, SearchOptions),
            *(JobOptions, SelectCommandOptions),
        ),
        required=("index", "like", "out"),
        without=("model", "dtype", "data", *_TRAINING_ONLY),
    ),
    "prune": Command(
        "Make a mask in one shot.",
        "--model HuggingFaceTB/SmolLM2-135M --data tokens --method wanda --out runs/wanda",
        (ModelOptions, DataOptions, OutputOptions, PruneOptions, ClusterOptions),
        required=("model", "out"),
    ),
    "learn": replace(_RUN, summary="As run, but with no SparseGPT pass that is only for comparison."),
    "export": Command(
        "Apply a mask, and write the model or the mask in another format.",
        "--model HuggingFaceTB/SmolLM2-135M --mask runs/smol/mask.safetensors --format packed --out packed",
        (ModelOptions, OutputOptions, ExportOptions, DataOptions, ClusterOptions),
        required=("model", "out"),
        without=("dtype", "split", "validation_data", "test_data"),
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
        "Say what fits on your GPUs, what it will cost, and how much faster it will serve.",
        "--model meta-llama/Llama-2-7b-hf --gpus 1 --gpu-memory 80",
        (ModelOptions, PlanOptions, WindowOptions, LearnOptions, PlanCommandOptions),
        required=("model",),
        only=_PLAN,
    ),
    "bench": Command(
        "Time a sparse model against its dense form.",
        "--model packed",
        (ModelOptions, BenchOptions, TextOptions, TensorParallelOptions, BenchCommandOptions, ClusterOptions),
        required=("model",),
        without=("data", "max_tokens"),
    ),
    "serve": Command(
        "Serve a model over HTTP.",
        "--model packed --port 8000",
        (ServeOptions, ClusterOptions),
        required=("model",),
    ),
    "chat": Command("Talk to a server from the terminal.", "http://127.0.0.1:8000", (ChatOptions,), ("url",)),
    "doctor": Command(
        "Say what is installed, and what is missing, here or on a cluster.", "--json", (DoctorOptions,)
    ),
}
