"""Perplexity after mask learning, by the loop that the Ray workers run.

    python benchmarks/quality.py --model DIR --train c4-train.jsonl.gz --validation c4-validation.jsonl.gz \\
        --wikitext wiki.test.raw recipe=lean "recipe=lean state=lean-fp32" recipe=paper

Each further argument is one run, as options of `maskllm learn`. The prior is SparseGPT's mask.
"""

import argparse
import copy
import logging
import time

import torch
from shapes import DEVICE, HARDWARE

from maskllm import models, oneshot
from maskllm.config import Config
from maskllm.data import open_splits
from maskllm.evaluation import perplexity, wikitext2
from maskllm.learning import learn
from maskllm.tables import table

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("runs", nargs="*", default=["recipe=lean"], metavar="'KEY=VALUE ...'")
parser.add_argument("--model", required=True)
parser.add_argument("--train", required=True)
parser.add_argument(
    "--validation", required=True, help="its first 64 windows choose the mask, and are reported"
)
parser.add_argument("--wikitext", required=True, help="WikiText-2's raw test file, which chooses nothing")
parser.add_argument("--steps", type=int, default=500)
parser.add_argument("--seq-len", type=int, default=2048)
args = parser.parse_args()
logging.basicConfig(format="%(message)s")
logging.getLogger("maskllm").setLevel(logging.INFO)

held_out = {"validation_data": args.validation, "test_data": args.validation}
config = Config(model=args.model, data=args.train, steps=args.steps, **held_out)
tokenizer, dense = models.load_tokenizer(config), models.load_model(config)
splits = open_splits(config, tokenizer, args.seq_len)
rows = []


def score(name, mask=None, weights=None, cost=(None, None, None)):
    model = copy.deepcopy(dense)
    model.load_state_dict(weights or {}, strict=False)
    if mask:
        mask.apply(model.to(DEVICE))
    wiki = wikitext2(model.to(DEVICE), tokenizer, args.wikitext, args.seq_len)
    rows.append((name, wiki.perplexity, perplexity(model, splits.validation, 64).perplexity, *cost))
    print(rows[-1], flush=True)


score("dense")
prior = oneshot.prune(copy.deepcopy(dense), splits.train, config, DEVICE).mask
score("prior", prior)
for run in args.runs:
    changes = {
        key: value.split(",") if "," in value else value for key, value in (x.split("=") for x in run.split())
    }
    options, start = Config(**vars(config) | changes), time.perf_counter()
    learned = learn(dense, open_splits(options, tokenizer, args.seq_len), prior, options)
    set_up = time.perf_counter() - start - learned.seconds
    score(run, learned.mask, learned.weights, (learned.tokens, learned.seconds, set_up))
    torch.compiler.reset()

print(f"\n{args.model}, windows of {args.seq_len}, {HARDWARE}")
print(
    table(
        ["Run", "WikiText-2", "Validation", "Tokens", "Seconds learning", "Seconds compiling and starting"],
        rows,
    )
)
