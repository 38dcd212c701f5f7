"""Tokens a second inside vLLM, for the packed formats and their dense peers, on Llama-3-8B's shapes.

Weights are random. Every form keeps its output head and attention cache in 16 bits, unless its name says
otherwise. The engines start together, with vLLM's default compilation and CUDA graphs, and are then timed in
turn. An 80 GB GPU holds four at the default sizes.

python benchmarks/vllm_speed.py [--forms dense-fp8 packed-fp8-dynamic] [--batches 1 16 64] [--context 256]
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from maskllm.config.export import PACKED_FORMATS
from maskllm.io.tables import table

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
LAYERS = [f"self_attn.{name}_proj" for name in "qkvo"] + [
    f"mlp.{name}_proj" for name in ("gate", "up", "down")
]
MODULES = [f"model.layers.{block}.{layer}" for block in range(32) for layer in LAYERS]
NEW_TOKENS, PREFILL_TOKENS, CACHE_BYTES_A_TOKEN = 48, 4096, 128 << 10
INT4_KERNELS = ("humming", "machete", "marlin")
LOCAL = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_USE_FLASHINFER_SAMPLER": "0"}


def packed(format, head=None):
    return {"quant_method": "maskllm", "version": 2, "format": format, "modules": MODULES, "head": head}


INT4 = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
INT4["modules_in_block_to_quantize"] = LAYERS  # with no weight files to look at, vLLM would quantise none
# Each form's quantization_config.
FORMS = {
    "dense-bf16": None,
    "dense-fp8": None,
    **{f"dense-int4-{kernel}": INT4 for kernel in INT4_KERNELS},
    **{format: packed(format) for format in PACKED_FORMATS},
    "packed-int4-fp8-head": packed("packed-int4", "lm_head"),
}
ENGINE_OPTIONS = {
    "dense-fp8": {"quantization": "fp8_per_channel"},  # rounded at load; activations have a scale a token
    **{f"dense-int4-{kernel}": {"linear_backend": kernel} for kernel in INT4_KERNELS},
}


def tune(forms):
    """Tune our kernels while the GPU is quiet. The engines then read the choices from the cache."""
    from sparse_linear import SHAPES, random_weight

    from maskllm.kernels.sparse_linear import arrange, warm_up
    from maskllm.kernels.sparse_linear.packing import pack, pack_dense
    from maskllm.model.weight_format import weight_format

    for entry in (FORMS[form] for form in forms if form.startswith("packed")):
        for shape in SHAPES:
            warm_up(arrange(pack(random_weight(*shape), format=weight_format(entry["format"]))))
        if entry["head"]:
            warm_up(arrange(pack_dense(random_weight(CONFIG["vocab_size"], CONFIG["hidden_size"]))))


def start(form, batches, context):
    from vllm import LLM

    config = CONFIG | ({"quantization_config": FORMS[form]} if FORMS[form] else {})
    tokens = max(2 * PREFILL_TOKENS, max(batches) * (context + NEW_TOKENS + 16))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            enable_prefix_caching=False,
            max_model_len=max(context, PREFILL_TOKENS) + 2 * NEW_TOKENS,
            max_num_seqs=max(batches),
            max_num_batched_tokens=2 * PREFILL_TOKENS,
            kv_cache_memory_bytes=tokens * CACHE_BYTES_A_TOKEN,
            gpu_memory_utilization=0.05,
            compilation_config={"cudagraph_capture_sizes": batches},
            **ENGINE_OPTIONS.get(form, {}),
        )


def requests(batch, length, tokens):
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": random.choices(range(100_000), k=length)} for _ in range(batch)]
    return prompts, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)


def decoding_rate(engine, batch, context):
    """Tokens a second, over the steps in which the whole batch decodes."""
    prompts, sampling = requests(batch, context, NEW_TOKENS)
    for index, prompt in enumerate(prompts):
        engine.llm_engine.add_request(str(index), prompt, sampling)
    ends = []
    while engine.llm_engine.has_unfinished_requests():
        if len(engine.llm_engine.step()) == batch:
            ends.append(time.perf_counter())
    return batch * (len(ends) - 1) / (ends[-1] - ends[0])


def prefill_rate(engine):
    prompts, sampling = requests(1, PREFILL_TOKENS, 1)
    times = timeit.repeat(lambda: engine.generate(prompts, sampling, use_tqdm=False), number=1, repeat=7)
    return PREFILL_TOKENS / statistics.median(times)


def measure(form, batches, context, ready, turn):
    """Return tokens a second: of decoding at each batch size, and then of prefill."""
    try:
        engine = start(form, batches, context)
    finally:
        ready.wait()
    with turn:
        print(f"Timing {form}.", file=sys.stderr, flush=True)
        rates = [
            statistics.median(decoding_rate(engine, size, context) for _ in range(3)) for size in batches
        ]
        rates.append(prefill_rate(engine))
    engine.llm_engine.engine_core.shutdown()
    return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=["dense-fp8", "packed-fp8-dynamic"])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 64, 256])
    parser.add_argument("--context", type=int, default=256)
    arguments = parser.parse_args()
    os.environ.update(LOCAL)
    forms, spawn = arguments.forms, multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as pool:
        pool.submit(tune, forms).result()
    with spawn.Manager() as manager, ProcessPoolExecutor(len(forms), spawn) as pool:
        shared = arguments.batches, arguments.context, manager.Barrier(len(forms)), manager.Lock()
        jobs = {form: pool.submit(measure, form, *shared) for form in forms}
    rates = {form: job.result() for form, job in jobs.items() if not job.exception()}
    phases = [*(f"Decoding, batch {batch}" for batch in arguments.batches), f"Prefill of {PREFILL_TOKENS}"]
    print(table(["Tokens/s", *phases], [[form, *map(round, found)] for form, found in rates.items()]))
    speedups = []
    for form in (form for form in rates if form.startswith("packed")):
        kind = "dense-int4" if "int4" in form else "dense-fp8" if "fp8" in form else "dense-bf16"
        if peers := [found for peer, found in rates.items() if peer.startswith(kind)]:
            ratios = [ours / max(theirs) for ours, *theirs in zip(rates[form], *peers, strict=True)]
            speedups.append([f"{form} over {kind}", *ratios])
    print("\n" + table(["Speed-up", *phases], speedups))
    for job in jobs.values():
        job.result()  # raises for an engine that failed


if __name__ == "__main__":
    main()
