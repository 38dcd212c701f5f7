"""WikiText-2 perplexity of a model, dense and after each one-shot method at 2:4.

python benchmarks/oneshot.py --model DIR --train c4-train.jsonl.gz --wikitext wiki.test.raw
"""

import argparse
import copy
import time

import torch

from maskllm import evaluate, oneshot
from maskllm.config import Config
from maskllm.config.prune import PruneOptions
from maskllm.data import open_splits
from maskllm.io.tables import table
from maskllm.model import loading

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", required=True)
parser.add_argument("--train", required=True, help="the calibration text")
parser.add_argument("--wikitext", required=True, help="WikiText-2's raw test file")
parser.add_argument("--samples", type=int, default=128)
parser.add_argument("--seq-len", type=int, default=2048)
args = parser.parse_args()

config = Config(model=args.model, data=(args.train,))
device, tokenizer, dense = (
    loading.pick_device(config),
    loading.load_tokenizer(config),
    loading.load_model(config),
)
samples = open_splits(config, tokenizer, args.seq_len).train
rows = []


def score(name, model, seconds=None):
    perplexity = evaluate(
        copy.deepcopy(model).to(device), tokenizer, args.wikitext, task="wikitext2", seq_len=args.seq_len
    ).perplexity
    rows.append((name, perplexity, perplexity / rows[0][1] if rows else 1.0, seconds))
    print(f"{name}: {perplexity:.2f}", flush=True)


score("Dense", dense)
for name, method in (
    ("Magnitude", "magnitude"),
    ("Wanda", "wanda"),
    ("SparseGPT, with its update", "sparsegpt"),
):
    model, start = copy.deepcopy(dense), time.perf_counter()
    options = PruneOptions(
        method=method, update_weights=method == "sparsegpt", calibration_samples=args.samples
    )
    pruned = oneshot.prune(model, samples, options, device)
    score(name, model, time.perf_counter() - start)
    for note in pruned.notes:
        print(note)
pruned.mask.bound_to(dense).apply(dense)
score("SparseGPT, mask alone", dense)

hardware = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
print(f"\n{args.model}, {dense.dtype}, {args.samples} calibration windows of {args.seq_len}, {hardware}")
print(table(["2:4", "WikiText-2 perplexity", "Over dense", "Seconds to prune"], rows))
