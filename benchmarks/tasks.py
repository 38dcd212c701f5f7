"""How much of a tuned model's accuracy on its task a default run keeps, beside what else one could serve.

python benchmarks/tasks.py --model HuggingFaceTB/SmolLM2-360M-Instruct \\
    --smaller HuggingFaceTB/SmolLM2-135M-Instruct --train train.jsonl --test test.jsonl --out snips

Both dense models are tuned on --train. `maskllm run` gets the same chats, less a few that are held out, and
flags after `--` go to it. Every row is scored on all of --test, by a plain transformers loop. --out keeps the
models, the runs and each row's replies, so the same command goes on where it stopped.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from labelled_tasks import load, matches, read_chats, replies, tuned, write_chats
from shapes import HARDWARE

import maskllm
from maskllm.config.export import PACKED_FORMATS
from maskllm.evaluation.paired import paired_check
from maskllm.evaluation.rounding import baseline_rounding, packed_rounding, rounded
from maskllm.io.tables import table
from maskllm.model.layers import prunable_layers
from maskllm.model.weight_format import FP8_DYNAMIC

VALIDATION_SHARE, TEST_PROMPTS, MARGIN = 0.05, 500, 1
COLUMNS = ["", "Accuracy", "Against dense", "90 % interval", f"Margin of {MARGIN}", "Same answer", "Seconds"]


class Rows:
    """Each method gives a row's replies to the test file, and the seconds that making its model took."""

    def __init__(self, args):
        self.args, self.train, self.test = args, read_chats(args.train), read_chats(args.test)
        self.source = tuned(args.model, self.train, args.out / "dense", args.epochs)

    def dense(self):
        return replies(*load(self.source), self.test), None

    def smaller(self):
        folder = tuned(self.args.smaller, self.train, self.args.out / "smaller", self.args.epochs)
        return replies(*load(folder), self.test), None

    def fp8(self):
        model, tokenizer = load(self.source)
        with rounded(layers := prunable_layers(model), baseline_rounding("fp8", layers)):
            return replies(model, tokenizer, self.test), None

    def sparsegpt(self):
        (model, tokenizer), start = load(self.source), time.perf_counter()
        maskllm.prune(model, tokenizer, self.args.train, method="sparsegpt", update_weights=True)
        seconds = time.perf_counter() - start
        with rounded(prunable_layers(model), packed_rounding(FP8_DYNAMIC)):
            return replies(model, tokenizer, self.test), seconds

    def learned(self, format):
        """The seconds are the whole command's: Ray's start, generation, compiling, deciding and exports."""
        chats = [chat[:-1] if self.args.prompts_only else chat for chat in self.train]
        random.Random(0).shuffle(chats)
        out = self.args.out / format
        flags = ["--model", self.source, "--format", format, "--out", out]
        if self.args.prompts_only:  # the run sees no label at all, so it holds out prompts of its own
            flags += ["--test-examples", TEST_PROMPTS]
        else:
            cut = round(VALIDATION_SHARE * len(chats))
            validation, chats = write_chats(f"{out}-validation.jsonl", chats[:cut]), chats[cut:]
            flags += ["--validation-data", validation, "--test-data", self.args.test]
        flags += ["--data", write_chats(f"{out}-train.jsonl", chats)]
        torch.cuda.empty_cache()
        start = time.perf_counter()
        command = [sys.executable, "-m", "ray_jobs", "run", *map(str, flags), *self.args.flags]
        subprocess.run(command, check=True, stdout=sys.stderr)
        seconds = time.perf_counter() - start
        return replies(*load(out / "packed"), self.test), seconds


def kept(file, measure):
    if file.exists():
        return json.loads(file.read_text())
    file.write_text(json.dumps(found := measure()))
    return found


def cells(texts, seconds, dense, labels):
    pairs = list(zip(matches(dense, labels), matches(texts, labels), strict=True))
    check = paired_check("exact_match", pairs, len(pairs), MARGIN)
    change = [f"{check.difference:+.2f}", f"{check.low:+.2f} to {check.high:+.2f}", check.outcome]
    change.append(100 * fmean(matches(texts, dense)))
    return [check.sparse, *([None] * len(change) if texts is dense else change), seconds and round(seconds)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--smaller", help="the next smaller dense model")
    parser.add_argument("--train", required=True)
    parser.add_argument("--test", required=True)
    parser.add_argument("--out", required=True, type=Path, help="a folder for this task and these settings")
    parser.add_argument("--formats", nargs="*", choices=PACKED_FORMATS, default=[FP8_DYNAMIC.name])
    parser.add_argument("--prompts-only", action="store_true", help="give the runs no answers")
    parser.add_argument("--epochs", type=int, default=2, help="of tuning the dense models")
    parser.add_argument("flags", nargs="*", help="for `maskllm run`")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    rows = Rows(args)
    measures = {
        **{f"Learned, {format}": partial(rows.learned, format) for format in args.formats},
        "Dense": rows.dense,
        "Dense FP8": rows.fp8,
        f"SparseGPT, {FP8_DYNAMIC.name}": rows.sparsegpt,
        **({"Smaller dense": rows.smaller} if args.smaller else {}),
    }
    found = {name: kept(args.out / f"{name}.json", measure) for name, measure in measures.items()}
    labels = [chat[-1]["content"] for chat in rows.test]
    print(f"{args.model} on {len(labels):,} examples of {args.test}, {HARDWARE}")
    print(table(COLUMNS, [[name, *cells(*row, found["Dense"][0], labels)] for name, row in found.items()]))


if __name__ == "__main__":
    main()
