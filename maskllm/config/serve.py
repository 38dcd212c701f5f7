"""Options for serving."""

import json
from dataclasses import dataclass
from typing import Any

from maskllm.config.engine import EngineOptions
from maskllm.config.schema import Options, option
from maskllm.errors import UserError

API_KEY_VARIABLE = "MASKLLM_API_KEY"
USUAL_RUNNING = 64  # sequences at once, where neither --max-running nor vLLM says
SURGE_PERCENT = 10  # of the replicas, rounded up: so many new ones start before an old one stops
# vLLM's arguments that the routes, the limits or Ray's reservations must agree with.
_OURS_TO_SET = {
    "--model": ("model", "model_weights", "hf_config_path", "tokenizer", "revision", "tokenizer_revision"),
    "--served-name": ("served_model_name",),
    "--max-context": ("max_model_len",),
    "--max-running": ("max_num_seqs",),
    "--dtype": ("dtype",),
    "--trust-remote-code": ("trust_remote_code",),
    "--reasoning-parser": ("reasoning_parser",),
    "--replicas": ("data_parallel_size", "data_parallel_size_local", "nnodes"),
    "--tensor-parallel": (
        *("tensor_parallel_size", "pipeline_parallel_size", "prefill_context_parallel_size"),
        "distributed_executor_backend",
    ),
}


@dataclass(frozen=True, kw_only=True)
class DeploymentOptions(EngineOptions):
    """What is served and how. These are also the arguments of the Ray Serve application."""

    served_name: str | None = option(None, "The model's name in the API. Default: --model as given.")
    replicas: int = option(1, "How many copies of the model to run.", minimum=1)
    max_replicas: int | None = option(None, "Add replicas under load, up to this many.", minimum=1)
    replica_cpus: int | None = option(
        None, "CPUs for each replica. Default: an equal share of this machine, or 1 on a cluster.", minimum=1
    )
    max_context: int | None = option(
        None,
        "The most tokens in a prompt plus its reply. Default: the model's, as far as memory allows.",
        minimum=2,
    )
    max_running: int | None = option(
        None,
        "How many sequences a replica decodes at once. Default: what `vllm serve` takes for the GPU, and 64 "
        "on the transformers engine.",
        minimum=1,
    )
    max_queue: int = option(256, "How many more requests may wait at a replica.", minimum=0)
    max_texts: int = option(128, "The most texts (prompts times n) in one request.", minimum=1)
    max_request_tokens: int = option(1 << 20, "The most tokens one request may read and write.", minimum=2)
    max_body_bytes: int = option(2 << 20, "The largest request body, in bytes.", minimum=1)
    allow_no_key: bool = option(False, f"Answer other machines although {API_KEY_VARIABLE} is not set.")
    tool_parser: str | None = option(
        None, "vLLM's parser for this model's tool calls, such as hermes or llama3_json. Turns on `tools`."
    )
    reasoning_parser: str | None = option(
        None, "vLLM's parser for this model's reasoning, such as qwen3. Moves it into a field of its own."
    )
    vllm_args: str | None = option(
        None, """More vLLM engine arguments, as JSON: '{"gpu_memory_utilization": 0.8}'."""
    )

    def check(self) -> None:
        super().check()
        if self.max_replicas is not None and self.max_replicas < self.replicas:
            raise UserError(
                f"--max-replicas {self.max_replicas} is below --replicas {self.replicas}. Raise it."
            )
        given = self.engine_arguments()
        for flag, names in _OURS_TO_SET.items():
            for name in given.keys() & names:
                raise UserError(f"--vllm-args cannot set {name}. Use {flag}.")

    def engine_arguments(self) -> dict[str, Any]:
        try:
            return {key.replace("-", "_"): value for key, value in json.loads(self.vllm_args or "{}").items()}
        except (AttributeError, ValueError, RecursionError):
            raise UserError(
                """--vllm-args must be a JSON object, such as '{"enforce_eager": true}'."""
            ) from None


@dataclass(frozen=True, kw_only=True)
class ServeOptions(DeploymentOptions):
    host: str = option("127.0.0.1", "The address to listen on.")
    port: int = option(8000, "The port to listen on.", minimum=1, maximum=65535)


@dataclass(frozen=True, kw_only=True)
class ChatOptions(Options):
    url: str = option("", "The server to talk to: a URL, or HOST:PORT.", positional=True)
    new_tokens: int | None = option(
        None, "The most tokens in a reply. Default: no limit in a conversation, and 64 otherwise.", minimum=1
    )
    raw: bool = option(False, "Continue each line as plain text, even if the model has a chat template.")
