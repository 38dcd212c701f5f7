"""Replies from vLLM, in this process."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import transformers

from maskllm.config.engine import EngineOptions
from maskllm.inference.reading import ReplyReader
from maskllm.inference.replies import GREEDY, MOST_AT_ONCE, Decoding, Prompt, Reply
from maskllm.inference.turns import end_settings
from maskllm.inference.vllm_settings import vllm_arguments
from maskllm.model import loading
from maskllm.model.precision import is_slow

TAKEN = 0.85  # of a GPU's free memory, by all its engines
# Left alone, vLLM records many small batches as CUDA graphs, and none above 512.
_GRAPH_SIZES = [1, 4, 16, 32, *range(64, MOST_AT_ONCE + 1, 64)]
_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # a spawned process would run the caller's script again
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # nvcc would build it at the start, for top-k and top-p alone
}


class OnVllm:
    name = "vllm"

    def __init__(self, options: EngineOptions, context: int, cache_bytes: int = 0) -> None:
        """An engine that shares its GPU is given `cache_bytes`: it cannot measure while the others start."""
        self._tokenizer, self._settings = loading.load_tokenizer(options), end_settings(options)
        device = loading.pick_device(options)
        own: dict[str, Any] = {"max_num_seqs": MOST_AT_ONCE, "disable_log_stats": True}
        if device.type == "cpu":
            own["max_num_seqs"] = 128
            if options.dtype == "auto" and is_slow(torch.bfloat16, device):
                own["dtype"] = "float32"
        else:  # vLLM asks for a share of the whole GPU, and fails if another program holds some of it
            free, total = torch.cuda.mem_get_info(device)
            own["gpu_memory_utilization"] = (cache_bytes or TAKEN * free) / total
            own["kv_cache_memory_bytes"] = cache_bytes or None
            own["compilation_config"] = {"cudagraph_capture_sizes": _GRAPH_SIZES}
        os.environ |= _ENVIRONMENT | dict(os.environ)
        arguments = vllm_arguments(options, context, device.type == "cpu", **own)
        import vllm

        self.llm = vllm.LLM(**arguments)

    def __call__(self, prompts: Sequence[Prompt], limit: int, how: Decoding = GREEDY) -> list[Reply]:
        import vllm

        read = ReplyReader(self._tokenizer, self._settings)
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
        done = self.llm.generate(asked, settings, use_tqdm=False)
        return [read(prompt, each.outputs[0].token_ids) for prompt, each in zip(prompts, done, strict=True)]

    def close(self) -> None:
        self.llm.llm_engine.engine_core.shutdown()


def _seed_worker(seed: int, worker: object) -> None:
    transformers.set_seed(seed)
