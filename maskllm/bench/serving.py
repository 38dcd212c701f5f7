"""Times a packed export in vLLM on the user's own requests, and then the dense model in FP8."""

import json
import logging
import random
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from statistics import fmean, median
from typing import Any

import torch

from maskllm.bench.steady import TimedRequest, repeated, tokens_per_second
from maskllm.config import Config
from maskllm.config.plan import REPLY_TOKENS
from maskllm.errors import UserError
from maskllm.inference.engine_sizes import EngineSizes
from maskllm.inference.prompts import load_prompts, with_ids
from maskllm.inference.replies import Prompt
from maskllm.inference.vllm_engine import OnVllm
from maskllm.inference.vllm_settings import server_graphs
from maskllm.io.progress import progress_bar
from maskllm.model import loading
from maskllm.model.layers import prunable_layers
from maskllm.packed.spec import is_packed, read_entry
from maskllm.report.speeds import Load

log = logging.getLogger(__name__)

MOST_PROMPTS = 4096
ROUNDS, FEWEST_ENDS = 2, 8  # a timing lasts until so many times its batch, and so many requests, have ended
LEAST_SECONDS = 2  # on a GPU, where so many short replies can end in a tenth of that
NOISY = 1.1  # the ratio of the highest speed-up that the timings allow to the lowest
_ROUNDING = "fp8_per_channel"  # as it loads: weights by row, and activations by token
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
# vLLM rounds no head as it loads, so the dense model's is declared to be stored so.
_FP8_HEAD = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {
        "head": {
            "targets": ["re:.*lm_head"],
            "weights": _FP8 | {"strategy": "channel"},
            "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
        }
    },
}


class TimedEngine(OnVllm):
    """As a server starts: compiled, and on a GPU with its scheduler in a process of its own."""

    otherwise = "leave out --prompts to time one step in transformers"

    def __init__(self, options: Config, context: int, **changes: Any) -> None:
        if loading.pick_device(options).type == "cuda":
            self.variables = self.variables | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
        own: dict[str, Any] = {
            "max_num_seqs": (most := max(options.batch_sizes)),
            "compilation_config": server_graphs(most),
            "kernel_config": {},
        }
        super().__init__(options, context, most, **own | changes)


def compare_served(options: Config) -> dict[str, Any]:
    """Rates are in tokens of the replies, and `speedup` is that of the largest batch."""
    on_gpu = loading.pick_device(options).type == "cuda"
    dense_model, changes = _dense_side(options, on_gpu)
    requests, notes = read_requests(options)
    if not on_gpu:
        notes.append("A CPU runs neither our kernels nor FP8, so this says nothing about a GPU.")
    lengths = [len(request.prompt) + request.reply_tokens for request in requests]
    sizes, most = _sizes(options), max(options.batch_sizes)
    free = torch.cuda.mem_get_info()[0] if on_gpu else sys.maxsize
    cache = sizes.cache(max(lengths), most, free, options.tensor_parallel)  # the same on both sides
    if (held := cache * options.tensor_parallel / sizes.token / fmean(lengths)) < most:
        notes.append(f"The attention cache holds about {held:.0f} of these requests, so any more wait.")
    rates = partial(_rates, requests=requests, context=max(lengths), kv_cache_memory_bytes=cache)
    sparse = rates(options, "Timing sparse")
    dense = rates(replace(options, model=dense_model), "Timing dense", **changes)
    rows = [compared(n, dense[n], sparse[n]) for n in sparse]
    notes += [
        f"At batch {row['batch']}, repeated timings allow any speed-up from {row['lowest_speedup']:.2f} to "
        f"{row['highest_speedup']:.2f}. Stop other work on this machine, and time it again."
        for row in rows
        if row["highest_speedup"] > NOISY * row["lowest_speedup"]
    ]
    load = Load.of([x.prompt for x in requests], [x.reply_tokens for x in requests])
    return load._asdict() | {
        "against": "fp8" if on_gpu else "dense",
        "measured_on": f"your {load} on average, in vLLM"
        + f" split {options.tensor_parallel} ways" * (options.tensor_parallel > 1),
        "speedup": rows[-1]["speedup"],
        "batches": rows,
        "notes": notes,
    }


def compared(batch: int, dense: Sequence[float], sparse: Sequence[float]) -> dict[str, float]:
    return {
        "batch": batch,
        "dense_tokens_per_second": median(dense),
        "sparse_tokens_per_second": median(sparse),
        "speedup": median(sparse) / median(dense),
        "lowest_speedup": min(sparse) / max(dense),
        "highest_speedup": max(sparse) / min(dense),
    }


def read_requests(options: Config) -> tuple[list[TimedRequest], list[str]]:
    """The first prompts in a random order, each with the length of its reply; and notes on those."""
    prompts = with_ids(load_prompts(options, MOST_PROMPTS), options)
    tokenizer, answers = loading.load_tokenizer(options), map(_logged_reply, prompts)
    # One more token ends the turn.
    lengths = [len(tokenizer.tokenize(answer, verbose=False)) + 1 if answer else 0 for answer in answers]
    known, notes = [length for length in lengths if length], []
    usual = round(fmean(known)) if known else REPLY_TOKENS
    if len(known) < len(prompts) and not options.reply_tokens:
        notes.append(
            f"{len(prompts) - len(known):,} prompts have no logged answer, and were given replies of "
            f"{usual:,} tokens. --reply-tokens sets the length."
        )
    positions = loading.max_positions(loading.load_config(options)) or 1 << 30
    requests = [
        TimedRequest(prompt.ids, min(options.reply_tokens or length or usual, positions - len(prompt.ids)))
        for prompt, length in zip(prompts, lengths, strict=True)
    ]
    random.Random(0).shuffle(requests)
    return requests, notes


def _logged_reply(prompt: Prompt) -> str:
    """With its reasoning and its calls, which take time to write too."""
    record = prompt.record
    if not (record and record.messages):
        return record.text * record.is_example if record else ""
    turn = record.messages[-1] if record.messages[-1]["role"] == "assistant" else {}
    calls = [json.dumps(call.get("function", call)) for call in turn.get("tool_calls") or ()]
    texts = [turn.get("reasoning_content") or turn.get("reasoning"), turn.get("content")]
    return "".join(filter(None, [*texts, *calls]))


def _dense_side(options: Config, on_gpu: bool) -> tuple[str, dict[str, Any]]:
    """The dense model, and what its engine is told. Refuses what cannot be compared fairly."""
    if not find_spec("vllm"):
        raise UserError(
            f"--prompts are timed in vLLM, which is not installed. Install it, or {TimedEngine.otherwise}."
        )
    if not is_packed(config := loading.load_config(options)):
        raise UserError(
            f"{options.model} is not packed. Give a folder from `maskllm export --format packed`."
        )
    model, fp8_head = _empty(options), read_entry(dict(config.quantization_config)).head
    changes: dict[str, Any] = {"quantization": _ROUNDING if on_gpu else None}
    if on_gpu and torch.cuda.get_device_capability() == (9, 0):
        changes["moe_backend"] = "triton"  # faster there than vLLM's own choice, by benchmarks/experts.py
    if options.reference:
        reference = replace(options, model=options.reference)
        loading.require_dense(loading.load_config(reference))
        if _shapes(_empty(reference)) != _shapes(model):
            raise UserError(f"--reference has other layers than {options.model}. Give its own dense model.")
        if fp8_head:
            raise UserError(
                "vLLM cannot round the head of --reference, and the export's is FP8. Leave out --reference, "
                "or export without --fp8-head."
            )
        return options.reference, changes
    if any(layer.is_expert for layer in prunable_layers(model)):
        raise UserError("Random weights would not route tokens as the model's experts do. Add --reference.")
    stored = _FP8_HEAD if fp8_head and on_gpu else None
    if stored:
        changes = {"quantization_config": {"linear": _ROUNDING}}
    return options.model, changes | {"load_format": "dummy", "hf_overrides": {"quantization_config": stored}}


def _empty(options: Config) -> Any:
    return loading.empty_model(loading.load_config(options), options.trust_remote_code)


def _shapes(model: Any) -> dict[str, torch.Size]:
    return {layer.name: layer.weight.shape for layer in prunable_layers(model)}


def _sizes(options: Config) -> EngineSizes:
    """With the weights of the larger side."""
    model = _empty(options)
    fp8 = 2 * model.num_parameters() - sum(shape.numel() for shape in _shapes(model).values())
    sizes = EngineSizes.of(options)
    return sizes._replace(weights=max(sizes.weights, fp8))


def _rates(
    options: Config, label: str, requests: Sequence[TimedRequest], context: int, **changes: Any
) -> dict[int, list[float]]:
    log.info("%s: starting vLLM.", label)
    with closing(TimedEngine(options, context, **changes)) as engine:
        short = [request._replace(reply_tokens=min(request.reply_tokens, 4)) for request in requests]
        tokens_per_second(engine.llm, short, max(options.batch_sizes), 1)  # some kernels compile at first use
        least = LEAST_SECONDS * (loading.pick_device(options).type == "cuda")
        timing = partial(tokens_per_second, engine.llm, requests, least_seconds=least)
        return {
            batch: repeated(partial(timing, batch, max(ROUNDS * batch, FEWEST_ENDS)))
            for batch in progress_bar(sorted(set(options.batch_sizes)), desc=label)
        }
