"""Tokens a second inside vLLM, for the packed formats and their dense peers, on the shapes of real models.

Weights are random. Every form keeps its output head and attention cache in 16 bits, unless its name says
otherwise. The engines start together, with the CUDA graphs of `maskllm serve`, and are then timed in
turn. An 80 GB GPU holds four at the default sizes. With --load, requests of those lengths keep arriving, as
in `maskllm bench --prompts`, and the estimate of `maskllm plan` is printed too.

python benchmarks/vllm_speed.py [--model qwen3-4b] [--forms dense-fp8 packed-int4] [--load 1024 128]
"""

import argparse
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from transformers import AutoConfig

from maskllm.bench.serving import LEAST_SECONDS
from maskllm.bench.steady import TimedRequest, repeated, tokens_per_second
from maskllm.config.engine import EngineOptions
from maskllm.config.export import PACKED_FORMATS, FormatOptions
from maskllm.inference.vllm_settings import GRAPH_TOKENS, server_graphs, vllm_arguments
from maskllm.io.tables import table
from maskllm.model.attention_sizes import cached_values
from maskllm.model.layers import prunable_layers
from maskllm.model.loading import empty_model
from maskllm.model.weight_format import DENSE_FP8, weight_format
from maskllm.packed.spec import PackedSpec, fused_set
from maskllm.report import speeds

KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
EXPERTS = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
MISTRAL = {"head_dim": 128, "sliding_window": None}
MODELS = {
    "smollm2-360m": ("llama", (960, 2560, 32, 15, 5, 49152), {}),
    "smollm2-1.7b": ("llama", (2048, 8192, 24, 32, 32, 49152), {}),
    "llama-3.2-3b": ("llama", (3072, 8192, 28, 24, 8, 128256), {}),
    "qwen3-4b": ("qwen3", (2560, 9728, 36, 32, 8, 151936), {"head_dim": 128}),
    "qwen2.5-7b": ("qwen2", (3584, 18944, 28, 28, 4, 152064), {}),
    "llama-3-8b": ("llama", (4096, 14336, 32, 32, 8, 128256), {}),
    "mistral-nemo-12b": ("mistral", (5120, 14336, 40, 32, 8, 131072), MISTRAL),
    "mistral-small-24b": ("mistral", (5120, 32768, 40, 32, 8, 131072), MISTRAL),
    "qwen2.5-14b": ("qwen2", (5120, 13824, 48, 40, 8, 152064), {}),
    "qwen3-30b-a3b": ("qwen3_moe", (2048, 6144, 48, 32, 4, 151936), EXPERTS),
}
NEW_TOKENS, PREFILL_TOKENS = 48, 4096
SPECULATION = {"method": "eagle", "num_speculative_tokens": 3, "rejection_sample_method": "synthetic"}
INT4_KERNELS = ("humming", "machete", "marlin")
FORMS = ("dense-bf16", "dense-fp8", *(f"dense-int4-{x}" for x in INT4_KERNELS), *PACKED_FORMATS)
FORMS += ("packed-int4-fp8-head",)
ENGINE_OPTIONS = {
    # Rounded at load, and activations have a scale a token. Triton's experts are faster than the default's.
    "dense-fp8": {"quantization": "fp8_per_channel", "moe_backend": "triton"},
    **{f"dense-int4-{kernel}": {"linear_backend": kernel} for kernel in INT4_KERNELS},
}


def model_config(model, form="dense-bf16", blocks=None):
    family, sizes, more = MODELS[model]
    sizes = dict(zip(KEYS.split(), sizes, strict=True)) | ({"num_hidden_layers": blocks} if blocks else {})
    config = AutoConfig.for_model(family, dtype="bfloat16", max_position_embeddings=32768, **sizes, **more)
    shapes = empty_model(config)
    config.architectures = [type(shapes).__name__]
    names = [layer.name.rpartition(".")[0] for layer in prunable_layers(shapes)]
    if form.startswith("packed"):
        format = weight_format(form.removesuffix("-fp8-head"))
        modules = dict.fromkeys(names, format) | ({"lm_head": DENSE_FP8} if form.endswith("head") else {})
        config.quantization_config = {"quant_method": "maskllm", **PackedSpec(format, modules).entry()}
    elif "int4" in form:  # with no weight files to look at, vLLM would quantise no layer that is not named
        entry = {"bits": 4, "group_size": 128, "desc_act": False, "sym": True}
        config.quantization_config = {"quant_method": "gptq", "modules_in_block_to_quantize": names, **entry}
    return config


def tune(forms, model="llama-3-8b"):
    """Tune our kernels while the GPU is quiet. The engines then read the choices from the cache."""
    from sparse_linear import random_experts, random_weight

    from maskllm.kernels.sparse_linear.experts import warm_up_experts
    from maskllm.kernels.sparse_linear.linear import arrange, warm_up
    from maskllm.kernels.sparse_linear.packing import pack

    outputs, config = Counter(), model_config(model, blocks=1)
    for layer in prunable_layers(empty_model(config)):
        if layer.weight.ndim == 2:
            outputs[fused_set(layer.name), layer.inputs] += len(layer.weight)
    for form in (form.removesuffix("-fp8-head") for form in forms if form.startswith("packed")):
        for (_, inputs), rows in outputs.items():
            warm_up(arrange(pack(random_weight(rows, inputs), format=weight_format(form))))
        if experts := getattr(config, "num_experts", 0):
            sizes = experts, config.hidden_size, config.moe_intermediate_size
            warm_up_experts(random_experts(weight_format(form), *sizes))


def start(config, form, batch, longest, cached_tokens, accepted=None, **changes):
    os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
    own = {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "max_num_seqs": batch,
        "max_num_batched_tokens": 2 * PREFILL_TOKENS,
        "kv_cache_memory_bytes": cached_tokens * 2 * cached_values(config),
        "gpu_memory_utilization": 0.01,
        "compilation_config": server_graphs(batch),
    }
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        if accepted:
            draft = model_config("llama-3-8b", blocks=1)
            draft.save_pretrained(f"{folder}/draft")
            own["speculative_config"] = SPECULATION | {
                "model": f"{folder}/draft",
                "synthetic_acceptance_length": accepted,
            }
        changes = own | ENGINE_OPTIONS.get(form, {}) | changes
        arguments = vllm_arguments(EngineOptions(model=folder), longest, False, **changes)
        from vllm import LLM

        return LLM(**arguments)


def requests(prompt_tokens, reply_tokens, count=512):
    tokens = random.Random(0)
    return [TimedRequest(tokens.choices(range(40_000), k=prompt_tokens), reply_tokens) for _ in range(count)]


def typical(timing, *arguments, **more):
    return statistics.median(repeated(partial(timing, *arguments, **more)))


def rates_of(engine, arguments):
    """Tokens a second at each batch size. Without --load they are of decoding alone, and prefill follows."""
    if arguments.load:
        asked = requests(*arguments.load)
        timing = partial(tokens_per_second, engine, asked, least_seconds=LEAST_SECONDS)
        return [typical(timing, size, max(2 * size, 4)) for size in arguments.batches]
    asked = requests(arguments.context, NEW_TOKENS)
    decoding = [
        typical(tokens_per_second, engine, asked, size, 1, staggered=False) for size in arguments.batches
    ]
    return [*decoding, PREFILL_TOKENS * tokens_per_second(engine, requests(PREFILL_TOKENS, 1, 8), 1, 7)]


def measure(form, arguments, ready, turn):
    try:
        config, batch = model_config(arguments.model, form, arguments.blocks), max(arguments.batches)
        length = sum(arguments.load or (arguments.context, NEW_TOKENS)) + 16
        longest = max(length, PREFILL_TOKENS + 16)
        sizes = batch, longest, max(2 * longest, batch * length)
        graphs = server_graphs(batch, arguments.graph_tokens)
        graphs |= {"cudagraph_mode": "FULL"} if arguments.whole_graphs else {}
        engine = start(config, form, *sizes, arguments.accepted, compilation_config=graphs)
    finally:
        ready.wait()
    with turn:
        print(f"Timing {form}.", file=sys.stderr, flush=True)
        rates = rates_of(engine, arguments)
    engine.llm_engine.engine_core.shutdown()
    return rates


def estimated(form, arguments):
    shapes = empty_model(model_config(arguments.model, blocks=arguments.blocks))
    estimate = speeds.Estimate(shapes, speeds.Load(*arguments.load), FormatOptions())
    products = estimate.products(form, prunable_layers(shapes))
    return estimate.speedups(products, arguments.batches)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="llama-3-8b")
    parser.add_argument("--blocks", type=int, help="fewer than the model has")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=["dense-fp8", "packed-fp8-dynamic"])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 64, 256])
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--load", type=int, nargs=2, metavar=("PROMPT_TOKENS", "REPLY_TOKENS"))
    parser.add_argument(
        "--graph-tokens", type=int, default=GRAPH_TOKENS, help="the longest step with CUDA graphs"
    )
    parser.add_argument("--whole-graphs", action="store_true", help="with attention inside; unsafe to serve")
    parser.add_argument(
        "--accepted", type=float, help="for llama-3-8b: add an EAGLE draft that yields so many tokens a step"
    )
    arguments = parser.parse_args()
    forms, spawn = arguments.forms, multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as pool:
        pool.submit(tune, forms, arguments.model).result()
    with spawn.Manager() as manager, ProcessPoolExecutor(len(forms), spawn) as pool:
        shared = arguments, manager.Barrier(len(forms)), manager.Lock()
        jobs = {form: pool.submit(measure, form, *shared) for form in forms}
    rates = {form: job.result() for form, job in jobs.items() if not job.exception()}
    phases = [f"Batch {batch}" for batch in arguments.batches]
    phases += [] if arguments.load else [f"Prefill of {PREFILL_TOKENS}"]
    print(table(["Tokens/s", *phases], [[form, *map(round, found)] for form, found in rates.items()]))
    speedups = []
    for form in (form for form in rates if form.startswith("packed")):
        for kind in ("dense-bf16", "dense-fp8", "dense-int4"):
            if peers := [found for peer, found in rates.items() if peer.startswith(kind)]:
                ratios = [ours / max(theirs) for ours, *theirs in zip(rates[form], *peers, strict=True)]
                speedups.append([f"{form} over {kind}", *ratios])
        if arguments.load and not arguments.accepted and form in PACKED_FORMATS:
            speedups.append([f"{form} over dense-fp8, estimated", *estimated(form, arguments)])
    print("\n" + table(["Speed-up", *phases], speedups))
    for job in jobs.values():
        job.result()  # raises for an engine that failed


if __name__ == "__main__":
    main()
