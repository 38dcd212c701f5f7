"""Sampling continuations, greedily or at temperature 1, with vLLM or with transformers."""

import math
import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
import transformers

from maskllm.config.generate import GenerationOptions
from maskllm.errors import UserError
from maskllm.inference.replies import generate_replies
from maskllm.model import loading
from maskllm.model.attention_sizes import cached_values, common_key_value_heads
from maskllm.model.placement import gpu_capacity
from maskllm.model.precision import fast_dtype, is_slow

MOST_AT_ONCE = 1024  # sequences on one GPU; more are no faster
MOST_FILLED = 0.8  # of a GPU, by the weights; the sequences' keys and values need the rest
MOST_ENGINES = 4  # on one GPU
_TAKEN = 0.85  # of a GPU's free memory, by all its engines
_TYPICAL_TOKENS = 512  # of a sequence that is being written
_WORKING_BYTES = 3 << 30  # of an engine: its CUDA context, graphs and logits
# Left alone, vLLM records many small batches as CUDA graphs, and none above 512.
_GRAPH_SIZES = [1, 4, 16, 32, *range(64, MOST_AT_ONCE + 1, 64)]
_VLLM_SETTINGS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # in this process, so that our seeds reach its sampler
    "VLLM_HOST_IP": "127.0.0.1",  # else it asks the network for its address
    "GLOO_SOCKET_IFNAME": "lo",  # an engine's ranks are all on this machine
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # nvcc would build it at the start, for top-k and top-p alone
}


class TextEngine(Protocol):
    name: str

    def __call__(
        self, prompts: list[list[int]], limit: int, seed: int, greedy: bool = False
    ) -> list[list[int]]:
        """For each prompt, 1 to `limit` new tokens, without the one that ended them.

        Left free, some models end nearly every text at its start token: SmolLM2-1.7B ends 99.8 % there.
        """


def engine_for(options: GenerationOptions, gpu: bool) -> str:
    source = Path(loading.model_source(options.model))
    is_adapter = source.is_dir() and not (source / "config.json").exists()
    usable = bool(find_spec("vllm")) and not is_adapter
    if options.engine == "vllm" and not usable:
        cause = (
            f"{options.model} is an adapter, which vLLM cannot merge"
            if is_adapter
            else "vLLM is not installed"
        )
        raise UserError(f"{cause}. Use --engine transformers.")
    return options.engine if options.engine != "auto" else "vllm" if usable and gpu else "transformers"


def shards(options: GenerationOptions, gpu: bool) -> int:
    """How many GPUs share one copy of the model. Only vLLM splits it, and only into equal parts."""
    if options.tensor_parallel == 1 or engine_for(options, gpu) != "vllm":
        return 1
    return math.gcd(options.tensor_parallel, common_key_value_heads(loading.load_config(options)))


class _EngineBytes(NamedTuple):
    weights: int
    cache: int  # the keys and values of a full batch
    working: int = _WORKING_BYTES


def typical_cache_bytes(model_config: Any, itemsize: int = 2) -> int:
    """The keys and values of a sequence that is being written. Each new token reads them all."""
    return _TYPICAL_TOKENS * cached_values(model_config) * itemsize


def _engine_bytes(options: GenerationOptions) -> _EngineBytes:
    model = loading.empty_model(loading.load_config(options), options.trust_remote_code)
    itemsize = 4 if options.dtype == "float32" else 2
    cache = MOST_AT_ONCE * typical_cache_bytes(model.config, itemsize)
    return _EngineBytes(model.num_parameters() * itemsize, cache)


def engines_per_gpu(options: GenerationOptions, free_bytes: float | None = None) -> int:
    """As many as fit with full batches. A small model's GPU would wait for a single engine's Python."""
    if engine_for(options, gpu=True) != "vllm" or shards(options, gpu=True) > 1:
        return 1
    free = free_bytes or torch.cuda.mem_get_info()[0]
    return max(1, min(MOST_ENGINES, int(_TAKEN * free // sum(_engine_bytes(options)))))


def require_room(options: GenerationOptions, gpu_bytes: float) -> None:
    config = loading.load_config(options)
    if hasattr(config, "quantization_config"):  # its weights' number does not give their size
        return
    size, gpus = _engine_bytes(options).weights, shards(options, gpu=True)
    if (needed := size / (MOST_FILLED * gpu_bytes)) > gpus:
        raise UserError(
            f"To write text, the model's {size / 2**30:.1f} GiB of weights must fit {gpus} x "
            f"{gpu_bytes / 2**30:.1f} GiB of GPU memory, with room to spare. Use vLLM with "
            f"--tensor-parallel {2 ** math.ceil(math.log2(needed))}, or learn on --data alone."
        )


def open_engine(options: GenerationOptions, tokenizer: Any, context: int, alone: bool = True) -> TextEngine:
    """`context` is the most tokens of a prompt and its continuation. Unless `alone`, others share the GPU."""
    device = loading.pick_device(options)
    if device.type == "cuda":
        require_room(options, gpu_capacity(device))
    if engine_for(options, device.type == "cuda") == "vllm":
        return _OnVllm(options, device, context, alone)
    return _OnTransformers(options, device, tokenizer)


class _OnTransformers:
    name = "transformers"

    def __init__(self, options: GenerationOptions, device: torch.device, tokenizer: Any) -> None:
        self.model: Any = loading.load_model(options)
        self.model.to(device)
        self.tokenizer = tokenizer

    def __call__(
        self, prompts: list[list[int]], limit: int, seed: int, greedy: bool = False
    ) -> list[list[int]]:
        size = self._batch_size(max(map(len, prompts)) + limit) if self.model.device.type == "cuda" else None
        how: dict[str, Any] = {
            "temperature": float(not greedy),
            "seed": seed,
            "batch_size": size,
            "progress": False,
        }
        with fast_dtype(self.model):
            replies = generate_replies(self.model, self.tokenizer, prompts, limit, may_be_empty=False, **how)
        return [reply.ids for reply in replies]

    def _batch_size(self, tokens: int) -> int:
        """From the GPU's size and not from what is free, so that a resumed run makes the same batches."""
        config = self.model.config.get_text_config()
        cache = 2 * config.num_hidden_layers * config.hidden_size * self.model.dtype.itemsize
        row = tokens * (cache + 64 * config.hidden_size) + 32 * config.vocab_size
        room = torch.cuda.get_device_properties(self.model.device).total_memory
        return int(max(1, min(MOST_AT_ONCE, 0.6 * (room - self.model.get_memory_footprint()) // row)))


class _OnVllm:
    name = "vllm"

    def __init__(self, options: GenerationOptions, device: torch.device, context: int, alone: bool) -> None:
        for name, value in _VLLM_SETTINGS.items():
            os.environ.setdefault(name, value)
        import vllm

        arguments: dict[str, Any] = {"dtype": options.dtype, "max_num_seqs": MOST_AT_ONCE}
        if (gpus := shards(options, device.type == "cuda")) > 1:  # this process already holds them all
            arguments |= {"tensor_parallel_size": gpus, "distributed_executor_backend": "mp"}
        if device.type == "cpu":  # left alone, it would compile for minutes and take most of the memory
            os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
            arguments |= {"enforce_eager": True, "kv_cache_memory_bytes": 2 << 30, "max_num_seqs": 128}
            if options.dtype == "auto" and is_slow(torch.bfloat16, device):
                arguments["dtype"] = "float32"
        else:  # vLLM asks for a share of the whole GPU, and fails if another program holds some of it
            free, total = torch.cuda.mem_get_info(device)
            arguments["gpu_memory_utilization"] = _TAKEN * free / total
            arguments["compilation_config"] = {"cudagraph_capture_sizes": _GRAPH_SIZES}
            if not alone:  # it cannot measure what is free while the others start
                size = _engine_bytes(options)
                arguments |= {
                    "kv_cache_memory_bytes": size.cache,
                    "gpu_memory_utilization": size.cache / total,
                }
        self.engine = vllm.LLM(
            loading.model_source(options.model),
            trust_remote_code=options.trust_remote_code,
            max_model_len=context,
            generation_config="vllm",  # the model's own settings would narrow what it writes
            disable_log_stats=True,
            **arguments,
        )

    def __call__(
        self, prompts: list[list[int]], limit: int, seed: int, greedy: bool = False
    ) -> list[list[int]]:
        import vllm

        # A seed for each request would make vLLM sample them one by one.
        self.engine.collective_rpc(partial(_seed_worker, seed))
        settings = vllm.SamplingParams(
            temperature=float(not greedy), min_tokens=1, max_tokens=limit, detokenize=False
        )
        done = self.engine.generate([{"prompt_token_ids": ids} for ids in prompts], settings, use_tqdm=False)
        outputs = (request.outputs[0] for request in done)
        return [list(out.token_ids[: -1 if out.finish_reason == "stop" else None]) for out in outputs]


def _seed_worker(seed: int, worker: object) -> None:
    transformers.set_seed(seed)
