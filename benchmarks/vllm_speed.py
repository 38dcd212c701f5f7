"""Dense against packed tokens a second inside vLLM, on a Llama-3-8B-shaped model with random weights.

Both engines start together, with vLLM's default compilation and CUDA graphs, and are then timed in turn.

python benchmarks/vllm_speed.py [--batches 1 16 64 128] [--context 256]
"""

import argparse
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from maskllm.tables import table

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
PACKED = {"quantization_config": {"quant_method": "maskllm", "version": 1, "modules": MODULES}}
NEW_TOKENS = 64
CACHE_BYTES_A_TOKEN = 128 << 10


def measure(config, batches, context, ready, turn):
    """Return (prefill, decoding) tokens a second by batch size."""
    from vllm import LLM, SamplingParams

    length = context + NEW_TOKENS + 32
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        try:
            engine = LLM(
                folder,
                load_format="dummy",
                skip_tokenizer_init=True,
                enable_prefix_caching=False,
                max_model_len=length,
                max_num_seqs=max(batches),
                # All prompts are read in one step, so that every later step is a full batch of decoding.
                max_num_batched_tokens=max(batches) * length,
                kv_cache_memory_bytes=max(batches) * length * CACHE_BYTES_A_TOKEN,
                gpu_memory_utilization=0.3,
                compilation_config={"cudagraph_capture_sizes": batches},
            )
        except BaseException:
            ready.abort()
            raise

    def seconds(batch, tokens):
        prompts = [{"prompt_token_ids": random.choices(range(100_000), k=context)} for _ in range(batch)]
        times = []
        for _ in range(3):
            start = time.perf_counter()
            engine.generate(
                prompts, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True), use_tqdm=False
            )
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    ready.wait()
    rates = {}
    with turn:
        for batch in batches:
            whole, prefill = seconds(batch, 1 + NEW_TOKENS), seconds(batch, 1)
            rates[batch] = batch * context / prefill, batch * NEW_TOKENS / (whole - prefill)
    engine.llm_engine.engine_core.shutdown()
    return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 64, 128])
    parser.add_argument("--context", type=int, default=256)
    arguments = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(2, spawn) as pool:
        shared = arguments.batches, arguments.context, manager.Barrier(2), manager.Lock()
        jobs = [pool.submit(measure, config, *shared) for config in (CONFIG, CONFIG | PACKED)]
        dense, packed = (job.result() for job in jobs)
    rows = [
        [phase, batch, round(dense[batch][i]), round(packed[batch][i]), packed[batch][i] / dense[batch][i]]
        for i, phase in [(1, "decoding"), (0, "prefill")]
        for batch in arguments.batches
    ]
    print(table(["Phase", "Batch", "Dense tokens/s", "Packed tokens/s", "Speed-up"], rows))


if __name__ == "__main__":
    main()
