"""How vLLM is started, for the server and for batches of prompts alike."""

import os
from typing import Any

from maskllm.config.engine import EngineOptions
from maskllm.model.loading import weights_source

_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",  # else it asks the network for its address
    "GLOO_SOCKET_IFNAME": "lo",  # an engine's ranks are all on this machine
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # else every engine would take the same cores
}
_CPU_CACHE_BYTES = 4 << 30  # unset, vLLM takes most of the machine's memory
GRAPH_TOKENS = 2048  # in a server's longest step with CUDA graphs. Beyond, the GPU seldom waits for Python


def server_graphs(running: int | None, longest: int = GRAPH_TOKENS) -> dict[str, Any]:
    """vLLM's `compilation_config`. Its own graphs end at 512 tokens or sooner, which a prompt soon exceeds.

    "cudagraph_mode": "FULL" would be faster still, but it has garbled replies: see docs/kernels.md.
    """
    sizes = {1, 2, 4, running or 1, *range(8, 256, 8), *range(256, 512, 16), *range(512, longest + 1, 64)}
    return {"cudagraph_capture_sizes": sorted(size for size in sizes if size <= longest)}


def vllm_arguments(options: EngineOptions, context: int, on_cpu: bool, **changes: Any) -> dict[str, Any]:
    """The engine's arguments. This also sets the variables that vLLM reads as it starts."""
    arguments: dict[str, Any] = {
        "model": weights_source(options.model),
        "trust_remote_code": options.trust_remote_code,
        "dtype": options.dtype,
        "tensor_parallel_size": options.tensor_parallel,
        "max_model_len": context,
        "generation_config": "vllm",  # the model's own settings would narrow what it writes
        "language_model_only": True,  # else a vision tower is loaded, and a request can have a URL fetched
    }
    if options.tensor_parallel > 1:
        arguments["distributed_executor_backend"] = "mp"  # this process already holds the GPUs
    if on_cpu:
        arguments |= {"enforce_eager": True, "kv_cache_memory_bytes": _CPU_CACHE_BYTES}
        arguments["worker_cls"] = "maskllm.inference.vllm_cpu_worker.Worker"
    arguments |= changes
    os.environ.update(_ENVIRONMENT | dict(os.environ))
    if on_cpu and arguments["enforce_eager"]:  # else the first sampled token waits for a compiler
        os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    return arguments
