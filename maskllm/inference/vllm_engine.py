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
from maskllm.inference.reading import ReplyReader
from maskllm.inference.replies import GREEDY, MOST_AT_ONCE, Decoding, Prompt, Reply
from maskllm.inference.turns import end_settings
from maskllm.inference.vllm_settings import vllm_arguments
from maskllm.io.progress import progress_bar
from maskllm.model import loading
from maskllm.model.precision import is_slow

TAKEN = 0.85  # of a GPU's free memory, by all its engines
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

    def __init__(self, options: EngineOptions, context: int, cache_bytes: int = 0, fp8: bool = False) -> None:
        """An engine that shares its GPU is given `cache_bytes`: it cannot measure while the others start."""
        self._tokenizer, self._settings = loading.load_tokenizer(options), end_settings(options)
        self._before = set(os.environ), torch.get_num_threads()
        os.environ.update(_ENVIRONMENT | dict(os.environ))
        try:
            self.llm = _start(options, context, cache_bytes, fp8)
        except UserError:
            raise
        except Exception as error:  # vLLM raises many types, bare assertions among them
            cause = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
            raise UserError(f"vLLM did not start. {cause}. Fix it, or use --engine transformers.") from error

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
        self.llm, (variables, threads) = None, self._before
        gc.collect()  # its compiled code holds the weights until then
        torch.cuda.empty_cache()
        torch.set_num_threads(threads)
        for name in os.environ.keys() - variables:  # they would keep this process from learning across nodes
            del os.environ[name]


def _start(options: EngineOptions, context: int, cache_bytes: int, fp8: bool) -> Any:
    device = loading.pick_device(options)
    own: dict[str, Any] = {"max_num_seqs": MOST_AT_ONCE, "quantization": "fp8_per_channel" if fp8 else None}
    if device.type == "cpu":
        own["max_num_seqs"] = 128
        if options.dtype == "auto" and is_slow(torch.bfloat16, device):
            own["dtype"] = "float32"
    else:  # vLLM asks for a share of the whole GPU, and fails if another program holds some of it
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        own["gpu_memory_utilization"] = (cache_bytes or TAKEN * free) / total
        own["kv_cache_memory_bytes"] = cache_bytes or None
    arguments = vllm_arguments(options, context, device.type == "cpu", **own)
    import vllm

    if device.type == "cuda":
        arguments["compilation_config"] = graph_settings(arguments["model"], options.trust_remote_code)
    return vllm.LLM(**arguments, disable_log_stats=True)


def graph_settings(source: str, trust_remote_code: bool) -> dict[str, Any]:
    """A whole-model graph needs a recurrent state for each of `MOST_AT_ONCE` sequences, which may not fit."""
    from vllm.config import ModelConfig
    from vllm.plugins import load_general_plugins

    load_general_plugins()  # else the config of a packed export is refused
    model = ModelConfig(source, trust_remote_code=trust_remote_code)
    by_pieces = {"cudagraph_mode": "PIECEWISE"} if model.is_hybrid or model.is_attention_free else {}
    return {"cudagraph_capture_sizes": _GRAPH_SIZES} | by_pieces


def _bar(items: Any = None, **settings: Any) -> Any:
    return progress_bar(
        items, total=settings.get("total"), desc="Generating", unit="reply", disable=bool(items)
    )


def _seed_worker(seed: int, worker: object) -> None:
    transformers.set_seed(seed)
