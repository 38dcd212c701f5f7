"""Tokens a second of `maskllm generate`, beside bare vLLM writing the same kind of documents in one call.

python benchmarks/generation.py --model HuggingFaceTB/SmolLM2-135M

For a base model, on one GPU. Neither time has loading or compiling: ours starts when every engine has
written a part, and vLLM's follows a first call. Bare vLLM is one engine with the settings that we give ours.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from shapes import DEVICE, HARDWARE

from maskllm.config import Config
from maskllm.generation.job import job_for
from maskllm.generation.part_writer import PartWriter
from maskllm.inference.engines import engines_per_gpu
from maskllm.io.generated import RECORD
from maskllm.io.tables import table


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--max-tokens", type=int, default=30_000_000 if DEVICE.type == "cuda" else 4_000)
    parser.add_argument("--seq-len", type=int, default=1024 if DEVICE.type == "cuda" else 32)
    parser.add_argument("--out", help="keep the text in this new folder")
    args = parser.parse_args()
    options = Config(model=args.model, seq_len=args.seq_len, engine="vllm")
    engines = engines_per_gpu(options) if DEVICE.type == "cuda" else 1
    with tempfile.TemporaryDirectory() as scratch:
        out = args.out or scratch
        flags = ["--model", args.model, "--max-tokens", args.max_tokens, "--seq-len", args.seq_len]
        flags += ["--engine", "vllm", "--workers", 1, "--out", out]
        subprocess.run([sys.executable, "-m", "ray_jobs", "generate", *map(str, flags)], check=True)
        parts = json.loads(Path(out, RECORD).read_text())["parts"]
        stored = [file.stat().st_mtime for file in sorted(Path(out).glob("part-*"))]
    if len(parts) < 2 * engines:
        sys.exit(f"{engines} engines wrote only {len(parts)} parts. Raise --max-tokens.")
    ours = sum(tokens for _, tokens, _ in parts[engines:]) / (stored[-1] - stored[engines - 1])

    author = PartWriter(task := job_for(options))
    import vllm  # after the author, which keeps it on this machine

    tokenizer, engine = author.tokenizer, author.engine.llm
    start = {"prompt_token_ids": [tokenizer.bos_token_id or tokenizer.eos_token_id]}
    settings = vllm.SamplingParams(temperature=1.0, max_tokens=task.limit)
    engine.generate([start] * 8, settings, use_tqdm=False)
    began = time.perf_counter()
    done = engine.generate([start] * parts[0][0], settings, use_tqdm=False)
    bare = sum(1 + len(request.outputs[0].token_ids) for request in done) / (time.perf_counter() - began)
    print(f"{args.model}, documents of up to {task.limit} tokens, {HARDWARE}")
    rows = [
        ("Bare vLLM", round(bare), 1.0),
        (f"maskllm generate, {engines} engines", round(ours), ours / bare),
    ]
    print(table(["", "Tokens a second", "Of bare vLLM"], rows))


if __name__ == "__main__":
    main()
