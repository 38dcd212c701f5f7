"""Tokens a second and peak memory of `maskllm prepare`, beside the bare tokenizer and `datasets.map`.

    python benchmarks/prepare.py --data c4-train.jsonl.gz

The documents are repeated into a JSON Lines file of each size. That does not flatter `prepare`, which looks
for repeated words only within a megabyte. The peers run on the smallest file, on all cores.
Each row is a fresh process. Its time leaves out imports, loading the tokenizer and starting Ray, which are
shown apart; its memory is the largest sum of proportional set sizes over that process and its children.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from functools import partial
from itertools import cycle
from pathlib import Path

import psutil

from maskllm.config import Config
from maskllm.data import read_documents
from maskllm.data.prepare import Preparation
from maskllm.data.tokens.chunks import CHUNK
from maskllm.data.tokens.word_cache import WordTokenizer
from maskllm.io.tables import table

BATCH = 1000


def load_tokenizer(config):
    from maskllm.model import loading

    return loading.load_tokenizer(config)


def bare(config):
    """The quickest call there is, on text that is in memory already. Its ids are not even fetched."""
    backend = load_tokenizer(config).backend_tokenizer
    texts = [document.text for document in read_documents(config)]
    batches = [texts[start : start + BATCH] for start in range(0, len(texts), BATCH)]
    start = time.perf_counter()
    tokens = sum(sum(map(len, backend.encode_batch_fast(batch))) for batch in batches)
    return tokens, time.perf_counter() - start


def datasets_map(config):
    """One process, whose tokenizer uses every core, so that no time goes to starting workers."""
    import datasets
    import pyarrow.compute

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.disable_progress_bars()
    tokenizer = load_tokenizer(config)
    start = time.perf_counter()
    text = datasets.Dataset.from_json(config.data[0], cache_dir=config.out)
    mapped = text.map(
        lambda rows: tokenizer(rows["text"], return_attention_mask=False),
        batched=True,
        batch_size=BATCH,
        remove_columns=["text"],
    )
    seconds = time.perf_counter() - start
    return pyarrow.compute.sum(pyarrow.compute.list_value_length(mapped.data["input_ids"])).as_py(), seconds


def prepare(config):
    from ray_jobs.cluster import connection
    from ray_jobs.prepare import chunks_on_ray

    preparation = Preparation(config, config.out, load_tokenizer(config))
    with connection.connect(config):
        start = time.perf_counter()
        prepared = preparation.run(partial(chunks_on_ray, workers=os.cpu_count(), wait=60))
        return prepared.tokens - prepared.documents, time.perf_counter() - start  # the peers add no EOS


def word_cache_gain(model, documents):
    """CPU seconds to encode the same chunks without and with the word cache: the best of three runs."""
    backend = load_tokenizer(Config(model=model)).backend_tokenizer
    texts = [document.text for document in documents]
    count = max(1, len(texts) * CHUNK // sum(map(len, texts)))
    chunks = [texts[start : start + count] for start in range(0, len(texts), count)]

    def whole(chunk):
        return [encoding.ids for encoding in backend.encode_batch_fast(chunk, add_special_tokens=False)]

    def seconds(encode):
        return min(timeit.repeat(lambda: [*map(encode, chunks)], timer=time.process_time, number=1, repeat=3))

    without, cached = seconds(whole), seconds(WordTokenizer(backend).encode)
    rows = [
        ["Whole documents", f"{without:.2f}", "1.00"],
        ["Word cache", f"{cached:.2f}", f"{without / cached:.2f}"],
    ]
    return table(["One worker's encoding", "CPU seconds", "Speed"], rows)


def memory_of_children():
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, OSError, StopIteration):
            lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
            total += 1024 * int(next(line for line in lines if line.startswith("Pss:")).split()[1])
    return total


def measure(function, model, path):
    """Tokens, seconds of work, seconds in all, and peak bytes."""
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as out, ProcessPoolExecutor(1, spawn) as pool:
        start, peak = time.perf_counter(), 0
        running = pool.submit(function, Config(model=model, data=(str(path),), out=out))
        while wait([running], timeout=2).not_done:
            peak = max(peak, memory_of_children())
        return *running.result(), time.perf_counter() - start, peak


def write_text(path, documents, megabytes):
    lines = cycle([json.dumps({"text": document.text}).encode() + b"\n" for document in documents])
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            file.write(next(lines))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", nargs="+", required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--megabytes", nargs="+", type=int, default=[100, 1000])
    arguments = parser.parse_args()
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    documents, sizes = list(read_documents(Config(data=arguments.data))), sorted(arguments.megabytes)
    peers = {"encode_batch_fast": bare, "datasets.map": datasets_map}
    rows, rates, peaks = [], [], []
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "text.jsonl")
        for size in sizes:
            write_text(path, documents, size)
            for name, function in (
                (peers if size == sizes[0] else {}) | {"maskllm prepare": prepare}
            ).items():
                tokens, seconds, whole, peak = measure(function, arguments.model, path)
                rates.append(tokens / seconds)
                peaks.append(peak)
                ratios = [f"{rates[-1] / rates[0]:.2f}", f"{seconds:.1f}", f"{whole - seconds:.1f}"]
                rows.append([name, str(size), f"{rates[-1]:,.0f}", *ratios, f"{peak / 1e6:,.0f}"])
    print(table(["", "Text MB", "Tokens/s", "Of bare", "Seconds", "Start-up s", "Peak MB"], rows))
    growth = peaks[-1] / peaks[len(peers)] - 1
    print(f"{os.cpu_count()} cores. Peak memory of prepare from {sizes[0]} to {sizes[-1]} MB: {growth:+.1%}")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # as in a Ray Data worker
    print(word_cache_gain(arguments.model, documents))


if __name__ == "__main__":
    main()
