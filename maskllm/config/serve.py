"""Options for serving."""

import json
from dataclasses import dataclass

from maskllm.config.common import ModelOptions, TensorParallelOptions
from maskllm.config.schema import Options, option
from maskllm.errors import UserError

API_KEY_VARIABLE = "MASKLLM_API_KEY"


@dataclass(frozen=True, kw_only=True)
class DeploymentOptions(TensorParallelOptions, ModelOptions):
    """What is served and how. These are also the arguments of the Ray Serve application."""

    engine: str = option(
        "auto",
        "What runs the model; auto takes vLLM if it is installed.",
        choices=("auto", "vllm", "transformers"),
    )
    served_name: str | None = option(None, "The model's name in the API. Default: --model as given.")
    replicas: int = option(1, "How many copies of the model serve.", minimum=1)
    max_replicas: int | None = option(None, "Add replicas under load, up to this many.", minimum=1)
    replica_cpus: int | None = option(
        None, "CPUs a replica. Default: an equal share of this machine, or 1 on a cluster.", minimum=1
    )
    max_context: int | None = option(
        None, "Tokens a sequence, prompt and reply together. Default: the model's, up to 8192.", minimum=2
    )
    max_running: int = option(64, "Sequences that a replica decodes at once.", minimum=1)
    max_queue: int = option(256, "Requests that a replica holds beyond --max-running.", minimum=0)
    max_texts: int = option(128, "Texts, or prompts times n, in one request.", minimum=1)
    max_request_tokens: int = option(1 << 20, "Tokens read and written for one request.", minimum=2)
    max_body_bytes: int = option(2 << 20, "The size of a request's body.", minimum=1)
    tool_parser: str | None = option(
        None, "vLLM's parser for this model's tool calls, such as hermes or llama3_json. Turns on `tools`."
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
        try:
            valid = isinstance(json.loads(self.vllm_args or "{}"), dict)
        except (ValueError, RecursionError):
            valid = False
        if not valid:
            raise UserError("""--vllm-args must be a JSON object, such as '{"enforce_eager": true}'.""")


@dataclass(frozen=True, kw_only=True)
class ServeOptions(DeploymentOptions):
    host: str = option("127.0.0.1", "The address to listen on.")
    port: int = option(8000, "The port to listen on.", minimum=1, maximum=65535)


@dataclass(frozen=True, kw_only=True)
class ChatOptions(Options):
    url: str = option("", "The server to talk to: a URL, or HOST:PORT.", positional=True)
    new_tokens: int = option(64, "How many tokens to add to each prompt.", minimum=1)
