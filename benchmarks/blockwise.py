"""Learning by blocks beside learning the whole model: perplexity, seconds and memory.

python benchmarks/blockwise.py --model DIR --train c4-train.jsonl.gz --validation c4-validation.jsonl.gz \\
    --wikitext wiki.test.raw --set update_weights=true \\
    --runs "recipe=blockwise steps=1000" "recipe=graded steps=1000" \\
           "recipe=blockwise steps=500 then recipe=graded steps=500"

What follows `then` starts from the result before it. Seconds leave out the prior and the compiler, which
runs in a trial beforehand. By blocks, a token is counted once for its steps in all the blocks. "Planned" is
what `maskllm plan` expects of the column before it.
"""

import sys
from dataclasses import replace

import torch
from learning_runs import Runs, changes, new_parser
from shapes import DEVICE, HARDWARE

from maskllm import evaluate
from maskllm.evaluation.in_memory import perplexity
from maskllm.io.tables import table
from maskllm.learning import Prior, check_run
from maskllm.learning.costs import GIB
from maskllm.learning.plan import gpu_memory

COSTS = ["Tokens", "µs a token", "Seconds", "Planned", "GiB", "Planned"]
NO_COSTS = (None,) * len(COSTS)
ON_GPU = DEVICE.type == "cuda"


def scores(runs, wikitext, sparse=None):
    model = runs.model(sparse)
    validation = perplexity(model, runs.splits.validation, runs.config.eval_windows).perplexity
    return validation, evaluate(
        model, runs.tokenizer, wikitext, task="wikitext2", seq_len=runs.seq_len
    ).perplexity


def compile_for(runs, settings):
    """Whole-model learning compiles before its clock starts, and blocks do so in their first steps."""
    if ON_GPU and replace(runs.config, **settings).recipe == "blockwise":
        runs.learn(**settings | {"steps": 2, "compile": True})


def learn_in_turn(runs, words):
    """For each run: its name, its result, and its COSTS up to its end."""
    learned, tokens, parts = None, 0, words.split(" then ")
    seconds = planned_seconds = peak = planned_peak = 0
    for count, settings in enumerate(map(changes, parts), 1):
        compile_for(runs, settings)
        options, room = replace(runs.config, **settings), gpu_memory(DEVICE) if ON_GPU else None
        plan = check_run(runs.dense.config, options, runs.seq_len, room)
        planned_seconds += plan.h100_hours * 3600
        planned_peak = max(planned_peak, plan.memory / GIB)
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()
        learned = runs.learn(learned and Prior(learned.mask, learned.weights), **settings)
        tokens, seconds = tokens + learned.tokens, seconds + learned.seconds
        peak = max(peak, torch.cuda.max_memory_allocated() / GIB if ON_GPU else 0)
        costs = tokens, 1e6 * seconds / tokens, seconds, planned_seconds, peak, planned_peak
        yield " then ".join(parts[:count]), learned, costs


def main():
    parser = new_parser(__doc__)
    parser.add_argument("--train", nargs="+", required=True, help="as --data, so with shares for a blend")
    parser.add_argument("--validation", required=True)
    parser.add_argument("--wikitext", required=True, help="a raw file of WikiText-2")
    parser.add_argument("--runs", nargs="+", required=True, metavar="'KEY=VALUE ...'")
    args = parser.parse_args()
    runs, rows = Runs(args, data=args.train, validation_data=args.validation, test_data=args.validation), []

    def add(name, sparse=None, costs=NO_COSTS):
        validation, wiki = scores(runs, args.wikitext, sparse)
        rows.append((name, *costs, validation, wiki, wiki / rows[0][-2] if rows else 1.0))
        print(rows[-1], file=sys.stderr, flush=True)

    add("dense")
    add("SparseGPT with its update", runs.prior("sparsegpt")[0])
    for words in args.runs:
        for row in learn_in_turn(runs, words):
            add(*row)
    print(f"{args.model}, {args.set}, windows of {runs.seq_len}, {HARDWARE}")
    print(table(["Run", *COSTS, "Validation", "WikiText-2", "Over dense"], rows))


if __name__ == "__main__":
    main()
