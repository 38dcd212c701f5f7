"""How much of a tuned model's accuracy on its task a default run keeps, beside what else one could serve.

python benchmarks/tasks.py --model HuggingFaceTB/SmolLM2-360M-Instruct \\
    --smaller HuggingFaceTB/SmolLM2-135M-Instruct --train train.jsonl --test test.jsonl --out snips

Both dense models are tuned on --train. `maskllm run` gets the same chats, less a few that are held out, and
flags after `--` go to it. Every row is scored on all of --test: by a plain transformers loop, or with --vllm,
which worked answers such as GSM8K's need. If a run learns from the labels, the dense model is tuned for as
many more tokens, and the run is compared with that.

--out keeps the models, the runs and each row's replies, so the same command goes on where it stopped. A row
that fails is left out. With --rows, several commands can share the work, once the dense model is tuned.
"""

import argparse
import gc
import json
import random
import subprocess
import sys
import time
import traceback
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from labelled_tasks import (
    answer_ids,
    load,
    matches,
    prompt_ids,
    read_chats,
    replies,
    served_replies,
    tuned,
    write_chats,
)
from shapes import HARDWARE
from transformers import AutoTokenizer

import maskllm
from maskllm.config.export import PACKED_FORMATS
from maskllm.evaluation.paired import paired_check
from maskllm.evaluation.rounding import baseline_rounding, rounded
from maskllm.io.storage import Location
from maskllm.io.tables import table
from maskllm.model.layers import prunable_layers
from maskllm.model.weight_format import FP8_DYNAMIC
from maskllm.report.decision import TAUGHT
from maskllm.report.run import RunReport

VALIDATION_SHARE, TEST_PROMPTS, MARGIN = 0.05, 500, 1
COLUMNS = [
    "",
    "Accuracy",
    "Of dense, %",
    "Against dense",
    "90 % interval",
    f"Margin of {MARGIN}",
    "Same answer",
    "Seconds",
]
PEERS = {
    "dense": "Dense",
    "taught": "Dense, with the run's training",
    "fp8": "Dense FP8",
    "sparsegpt": f"SparseGPT, {FP8_DYNAMIC.name}",
    "smaller": "Smaller dense",
}


class Rows:
    """Each method gives a row's replies to the test file, and the seconds that making its model took."""

    def __init__(self, args):
        self.args, self.train, self.test = args, read_chats(args.train), read_chats(args.test)

    @property
    def source(self):
        return tuned(self.args.model, self.train, self.args.out / "dense", self.args.epochs)

    def replies(self, folder, fp8=False):
        gc.collect()
        torch.cuda.empty_cache()
        if self.args.vllm:
            return served_replies(folder, self.test, fp8)
        model, tokenizer = load(folder)
        layers = prunable_layers(model)
        with rounded(layers, baseline_rounding("fp8", layers)) if fp8 else nullcontext():
            return replies(model, tokenizer, self.test)

    def dense(self):
        return self.replies(self.source), None

    def smaller(self):
        return self.replies(
            tuned(self.args.smaller, self.train, self.args.out / "smaller", self.args.epochs)
        ), None

    def fp8(self):
        return self.replies(self.source, fp8=True), None

    def taught(self):
        """The dense model after as many tokens of the labels as a run learned from. Nothing if none did."""
        reports = [RunReport.load(file.parent) for file in self.args.out.glob("packed*/report.json")]
        if not (tokens := [each.tokens for each in reports if TAUGHT in each.decision.reasons]):
            return None
        tokenizer = AutoTokenizer.from_pretrained(self.source)
        epoch = sum(map(len, prompt_ids(tokenizer, self.train) + answer_ids(tokenizer, self.train)))
        return self.replies(
            tuned(self.source, self.train, self.args.out / "taught", max(tokens) / epoch)
        ), None

    def sparsegpt(self):
        (model, tokenizer), start, out = load(self.source), time.perf_counter(), self.args.out / "sparsegpt"
        mask = maskllm.prune(model, tokenizer, self.args.train, method="sparsegpt", update_weights=True)
        seconds = time.perf_counter() - start
        maskllm.export(model, tokenizer, mask, out, format=FP8_DYNAMIC.name)
        del model
        return self.replies(out), seconds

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
        gc.collect()
        torch.cuda.empty_cache()
        start = time.perf_counter()
        command = [sys.executable, "-m", "ray_jobs", "run", *map(str, flags), *self.args.flags]
        subprocess.run(command, check=True, stdout=sys.stderr)
        seconds = time.perf_counter() - start
        return self.replies(out / "packed"), seconds


def keep(file, measure):
    """Whether it went well."""
    try:
        if not file.exists() and (found := measure()):
            Location(file).write_bytes(json.dumps(found).encode())
    except Exception:
        traceback.print_exc()
        return False
    return True


def cells(texts, seconds, dense, labels):
    pairs = list(zip(matches(dense, labels), matches(texts, labels), strict=True))
    check = paired_check("exact_match", pairs, len(pairs), MARGIN)
    change = [100 * check.sparse / check.dense if check.dense else None]
    change += [f"{check.difference:+.2f}", f"{check.low:+.2f} to {check.high:+.2f}", check.outcome]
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
    parser.add_argument("--vllm", action="store_true", help="score the rows through vLLM")
    parser.add_argument("--rows", nargs="*", help="measure only these: formats, or " + ", ".join(PEERS))
    parser.add_argument("--epochs", type=float, default=2, help="of tuning the dense models")
    parser.add_argument("flags", nargs="*", help="for `maskllm run`")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    rows = Rows(args)
    names = {format: f"Learned, {format}" for format in args.formats} | PEERS
    if not args.smaller:
        del names["smaller"]
    if unknown := set(args.rows or ()) - names.keys():
        parser.error(f"--rows takes {', '.join(names)}, and not {', '.join(unknown)}")
    files = {row: args.out / f"{row}.json" for row in names}
    went_well = [
        keep(files[row], getattr(rows, row) if row in PEERS else partial(rows.learned, row))
        for row in (names if args.rows is None else args.rows)
    ]
    found = {row: json.loads(file.read_text()) for row, file in files.items() if file.exists()}
    labels = [chat[-1]["content"] for chat in rows.test]
    if base := found.get("taught") or found.get("dense"):
        print(f"{args.model} on {len(labels):,} examples of {args.test}, {HARDWARE}")
        print(table(COLUMNS, [[names[row], *cells(*own, base[0], labels)] for row, own in found.items()]))
    sys.exit(not all(went_well))


if __name__ == "__main__":
    main()
