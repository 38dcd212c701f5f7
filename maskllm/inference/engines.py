"""Choosing the engine for a model's folder, and how many GPUs or engines it takes."""

import logging
import math
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from maskllm.config.engine import EngineOptions
from maskllm.errors import UserError
from maskllm.inference.engine_sizes import GIB, TAKEN, WORKING_BYTES, EngineSizes
from maskllm.inference.replies import TextEngine
from maskllm.inference.transformers_engine import ByBlocks, InMemory
from maskllm.inference.vllm_engine import OnVllm
from maskllm.model import loading
from maskllm.model.attention_sizes import common_key_value_heads
from maskllm.model.placement import fits, gpu_capacity, gpus_needed

log = logging.getLogger(__name__)

MOST_ENGINES = 4  # on one GPU


def engine_for(options: EngineOptions, gpu: bool) -> str:
    if options.engine == "transformers" or (options.engine == "auto" and not gpu):
        return "transformers"
    if (obstacle := _against_vllm(options)) and options.engine == "vllm":
        raise UserError(f"{obstacle}, or use --engine transformers.")
    return "transformers" if obstacle else "vllm"


def _against_vllm(options: EngineOptions) -> str:
    source = Path(loading.model_source(options.model))
    if source.is_dir() and not (source / "config.json").exists():
        return f"{options.model} is an adapter. Merge it first"
    if not find_spec("vllm"):
        return "vLLM is not installed. Install it"
    config = loading.load_config(options)
    stock: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if stock is None or stock.is_backend_compatible():  # vLLM can then run transformers' own code
        return ""
    from vllm import ModelRegistry

    known = {stock.__name__, *(config.architectures or ())} & set(ModelRegistry.get_supported_archs())
    return "" if known else f"vLLM cannot run {config.model_type} models. Give another --model"


def open_engine(options: EngineOptions, context: int, requests: int, fp8: bool = False) -> TextEngine:
    """`context` is the most tokens of a prompt and its reply. About so many `requests` will come in all.

    With `fp8`, which needs vLLM, weights are rounded by row and activations by token.
    """
    device = loading.pick_device(options)
    if fp8 or takes_vllm(options, device):
        split = options.section(EngineOptions, tensor_parallel=shards(options, device.type == "cuda"))
        return OnVllm(split, context, requests, fp8)
    model: Any = loading.load_model(options)
    if fits(model, device):
        return InMemory(model.to(device), loading.load_tokenizer(options), alone=True)
    log.info("%s is larger than the GPU, so its blocks go there anew for each token.", options.model)
    return ByBlocks(model, loading.load_tokenizer(options), device)


def takes_vllm(options: EngineOptions, device: torch.device) -> bool:
    if engine_for(options, gpu := device.type == "cuda") != "vllm":
        return False
    return not gpu or _fits_gpus(options, gpu_capacity(device))


def shards(options: EngineOptions, gpu: bool) -> int:
    """How many GPUs share one copy of the model. Only vLLM splits it, and only into equal parts."""
    if options.tensor_parallel == 1 or engine_for(options, gpu) != "vllm":
        return 1
    return math.gcd(options.tensor_parallel, common_key_value_heads(loading.load_config(options)))


def engines_per_gpu(options: EngineOptions, free_bytes: float | None = None) -> int:
    """As many as fit with full batches. A small model's GPU would wait for a single engine's Python."""
    if engine_for(options, gpu=True) != "vllm" or shards(options, gpu=True) > 1:
        return 1
    free, sizes = free_bytes or torch.cuda.mem_get_info()[0], EngineSizes.of(options)
    return max(1, min(MOST_ENGINES, int(TAKEN * free // (sizes.weights + sizes.full_batch + WORKING_BYTES))))


def _fits_gpus(options: EngineOptions, gpu_bytes: float) -> bool:
    """A model that does not fit goes by blocks, unless the user has asked for vLLM or for several GPUs."""
    size, split = EngineSizes.of(options).weights, shards(options, gpu=True)
    if (needed := gpus_needed(size, gpu_bytes)) > split and (options.engine == "vllm" or split > 1):
        raise UserError(
            f"For vLLM, the model's {size / GIB:.1f} GiB of weights must fit {split} x "
            f"{gpu_bytes / GIB:.1f} GiB of GPU memory, with room to spare. Use --tensor-parallel "
            f"{2 ** math.ceil(math.log2(needed))}, or the slower --engine transformers."
        )
    return needed <= split


def require_room(options: EngineOptions, gpu_bytes: float) -> None:
    """Refuse a model that vLLM was asked for and cannot hold."""
    if options.engine == "vllm" or shards(options, gpu=True) > 1:
        _fits_gpus(options, gpu_bytes)
