"""Indexing beside the bare embedder, its memory at ten times the corpus, recall, and what gets selected.

python benchmarks/retrieval.py --model HuggingFaceTB/SmolLM2-135M --web c4-train.jsonl.gz

The corpus is web text and 5 % Python, and the sample is 20,000 tokens of other Python. Each index is made in
a fresh process. Its time has all but the imports: tokenising, loading the embedder, embedding and writing.
The bare embedder gets a fifth of the same chunks as text, sorted by length, and is loaded already.
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers
from code_corpus import code_corpus
from shapes import DEVICE, HARDWARE

from maskllm.config import Config
from maskllm.io.storage import Location
from maskllm.io.tables import table
from maskllm.model.loading import load_tokenizer
from maskllm.pipeline.executor import InProcess
from maskllm.pipeline.indexing import index_corpus
from maskllm.pipeline.selecting import select_text
from maskllm.retrieval.index import IndexFolder
from ray_jobs.executor import OnRay


def index(config):
    start = time.perf_counter()
    with closing(OnRay(config)) as executor:
        record = index_corpus(config, executor)
    seconds, size = time.perf_counter() - start, Path(config.out, "index.faiss").stat().st_size
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return record.chunks, record.chunks / seconds, size / 2**20, peak / 2**20


@torch.inference_mode()
def bare_rate(config):
    folder = IndexFolder(Location(config.out))
    chunks = folder.source(folder.finished(), config).open()
    texts = chunks.texts(map(chunks.tokens, range(0, len(chunks), 5)))
    tokenizer, gpu = transformers.AutoTokenizer.from_pretrained(config.embedder), DEVICE.type == "cuda"
    model = transformers.AutoModel.from_pretrained(config.embedder, dtype="float16" if gpu else "float32").to(
        DEVICE
    )
    size, start = 512 if gpu else 32, time.perf_counter()
    texts.sort(key=len)
    for first in range(0, len(texts), size):
        inputs = tokenizer(texts[first : first + size], padding=True, return_tensors="pt").to(DEVICE)
        model(**inputs).last_hidden_state.mean(1).cpu()
    return len(texts) / (time.perf_counter() - start)


def select(config, like, is_code, max_tokens=None):
    out = f"{config.out}-selected"
    found = select_text(Config(index=config.out, like=like, out=out, max_tokens=max_tokens), InProcess())
    records = list(map(json.loads, Path(out, "text.jsonl").read_bytes().splitlines()))
    tokenizer = load_tokenizer(config)
    sizes = np.array([len(tokenizer(record["text"], verbose=False).input_ids) for record in records])
    code = sizes[[is_code[record["document"]] for record in records]].sum() / sizes.sum()
    return np.load(f"{out}/neighbours.npy"), found.tokens, f"{code:.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--web", required=True)
    parser.add_argument("--tokens", type=int, default=2_000_000)
    parser.add_argument("--index-type", default="OPQ32_128,IVF256,PQ32")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        flat = Config(model=args.model, out=f"{folder}/flat", workers=1)
        files, is_code = code_corpus(args.web, load_tokenizer(flat), args.tokens, folder)
        flat = replace(flat, data=files["data"])
        small = replace(flat, out=f"{folder}/small", max_tokens=args.tokens // 10)
        coded = replace(flat, out=f"{folder}/coded", index_type=args.index_type)
        made = []
        for config in (small, flat, coded):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                made.append((config.index_type or "Flat", *fresh.submit(index, config).result()))
            if config is flat:
                bare = bare_rate(flat)
        chosen, exact = [], None
        for config, limit in ((flat, None), (flat, args.tokens // 40), (coded, None)):
            neighbours, *figures = select(config, files["like"], is_code, limit)
            exact = neighbours if exact is None else exact
            recall = (neighbours[:, :, None] == exact[:, None]).any(1).mean()
            chosen.append((config.index_type or "Flat", limit, *figures, f"{recall:.1%}"))
    print(f"{flat.embedder}, {HARDWARE}. The bare embedder takes {bare:,.0f} chunks a second.")
    header = ["Index", "Chunks", "Chunks a second", "Its size, MiB", "Peak memory, MiB", "Of the bare rate"]
    print(table(header, [(*row, row[2] / bare) for row in made]), end="\n\n")
    print(table(["Index", "--max-tokens", "Tokens selected", "Of which code", "Recall of 20"], chosen))


if __name__ == "__main__":
    main()
