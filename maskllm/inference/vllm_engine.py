"""Replies from vLLM, in this process."""

import gc
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import transformers

from maskllm.config.engine import EngineOptions
from maskllm.errors import UserError
from maskllm.inference.engine_sizes import EngineSizes
from maskllm.inference.reading import ReplyReader
from maskllm.inference.replies import GREEDY, MOST_AT_ONCE, Decoding, Prompt, Reply
from maskllm.inference.turns import end_settings
from maskllm.inference.vllm_settings import vllm_arguments
from maskllm.io.progress import progress_bar
from maskllm.model import loading
from maskllm.model.placement import gpu_capacity
from maskllm.model.precision import is_slow

WORTH_COMPILING = 16_384  # requests; a small model answers as many in about the time that compiling takes
# Left alone, vLLM records many small batches as CUDA graphs, and none above 512.
_GRAPH_SIZES = [1, 4, 16, 32, *range(64, MOST_AT_ONCE + 1, 64)]
_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # a spawned process would run the caller's script again
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # nvcc would build it at the start, for top-k and top-p alone
}


class OnVllm:
    name = "vllm"
    otherwise = "use --engine transformers"
    variables = _ENVIRONMENT  # for as long as it runs, unless the user has set them

    def __init__(
        self, options: EngineOptions, context: int, requests: int, fp8: bool = False, **changes: Any
    ) -> None:
        """About so many `requests` will come in all. `changes` are arguments of vLLM's own."""
        self._tokenizer, self._settings = loading.load_tokenizer(options), end_settings(options)
        self._before = dict(os.environ), torch.get_num_threads()
        os.environ.update(self.variables | dict(os.environ))
        try:
            self.llm = _start(options, context, requests, fp8, changes)
        except BaseException as error:  # vLLM raises many types, bare assertions among them
            self._restore()
            if isinstance(error, UserError) or not isinstance(error, Exception):
                raise
            cause = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
            raise UserError(f"vLLM did not start. {cause}. Fix it, or {self.otherwise}.") from error

    def __call__(self, prompts: Sequence[Prompt], limit: int, how: Decoding = GREEDY) -> list[Reply]:
        import vllm

        read = ReplyReader(self._tokenizer, self._settings, how.role)
        # A seed for each request would make vLLM sample them one by one.
        self.llm.collective_rpc(partial(_seed_worker, how.seed))
        settings = vllm.SamplingParams(
            temperature=how.temperature,
            min_tokens=how.fewest,
            max_tokens=limit,
            stop_token_ids=read.stops,
            detokenize=False,
        )
        asked = [{"prompt_token_ids": list(prompt.ids)} for prompt in prompts]
        done = self.llm.generate(asked, settings, use_tqdm=how.progress and _bar) if asked else []
        return [read(prompt, each.outputs[0].token_ids) for prompt, each in zip(prompts, done, strict=True)]

    def close(self) -> None:
        self.llm.llm_engine.engine_core.shutdown()
        self.llm = None
        gc.collect()  # its compiled code holds the weights until then
        torch.cuda.empty_cache()
        self._restore()

    def _restore(self) -> None:
        variables, threads = self._before
        torch.set_num_threads(threads)
        for name in os.environ.keys() - variables:  # they would keep this process from learning across nodes
            del os.environ[name]
        os.environ.update(variables)


def _start(options: EngineOptions, context: int, requests: int, fp8: bool, changes: dict[str, Any]) -> Any:
    device = loading.pick_device(options)
    own: dict[str, Any] = {"quantization": "fp8_per_channel" if fp8 else None}
    if device.type == "cpu":
        own["max_num_seqs"] = 128
        if options.dtype == "auto" and is_slow(torch.bfloat16, device):
            own["dtype"] = "float32"
    arguments = vllm_arguments(options, context, device.type == "cpu", **own)
    import vllm

    if device.type == "cuda":
        from vllm.platforms import current_platform

        # vLLM would record into the memory pool of an earlier engine's graphs, which died with them.
        type(current_platform)._global_graph_pool = None
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        arguments |= batch_settings(options, context, requests, min(free, gpu_capacity(device)), total)
    engine = vllm.LLM  # which imports most of vLLM
    gc.freeze()  # it collects garbage several times as it starts, and a pass over the libraries is slow
    try:
        return engine(**arguments | changes, disable_log_stats=True)
    except BaseException:
        gc.unfreeze()  # as its shutdown does
        raise


def batch_settings(
    options: EngineOptions, context: int, requests: int, free: int, total: int
) -> dict[str, Any]:
    """For a GPU with `free` of its `total` bytes, on which other programs may come and go.

    vLLM's own way to size its cache is to measure, and it fails if any of them frees memory meanwhile.
    """
    from vllm.config import ModelConfig
    from vllm.plugins import load_general_plugins

    sizes = EngineSizes.of(options)
    cache = sizes.cache(context, requests, free, options.tensor_parallel)
    settings = {"kv_cache_memory_bytes": cache, "gpu_memory_utilization": cache / total}  # which must be free
    settings["max_num_seqs"] = at_once = min(requests, MOST_AT_ONCE)
    graphs = {"cudagraph_capture_sizes": [*(size for size in _GRAPH_SIZES if size < at_once), at_once]}
    load_general_plugins()  # else the config of a packed export is refused
    model = ModelConfig(loading.model_source(options.model), trust_remote_code=options.trust_remote_code)
    if model.is_hybrid or model.is_attention_free:
        # A whole-model graph needs a recurrent state for each sequence, which may not fit.
        return settings | {"compilation_config": graphs | {"cudagraph_mode": "PIECEWISE"}}
    if requests >= WORTH_COMPILING:
        return settings | {"compilation_config": graphs}
    # Compiling and warming up take up to a minute. Latent attention needs the warm-up, for its workspace.
    return settings | {
        "compilation_config": graphs | {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
        "kernel_config": {"enable_jit_warmup": model.use_mla, "enable_flashinfer_autotune": False},
    }


def _bar(items: Any = None, **settings: Any) -> Any:
    return progress_bar(
        items, total=settings.get("total"), desc="Generating", unit="reply", disable=bool(items)
    )


def _seed_worker(seed: int, worker: object) -> None:
    transformers.set_seed(seed)
