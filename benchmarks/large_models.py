"""Peak GPU memory and time of the blockwise recipe under a cap, beside what `maskllm plan` expects.

    python benchmarks/large_models.py llama-3-8b qwen3-30b-a3b llama-3-70b --cap 24

Each shape gets random weights and a few blocks, at each of --depths. It is pruned by --prior, learned and
scored by blocks, as a run would. The times are those of the last block, when all has been compiled.
"""

import argparse
import gc
import time
from itertools import pairwise

import torch
from shapes import DEVICE, HARDWARE, SHAPES, random_model, random_splits

from maskllm.config.learn import LearnOptions
from maskllm.config.prune import METHODS
from maskllm.evaluation.in_memory import perplexity
from maskllm.io.tables import table
from maskllm.learning import check_run, learn, make_prior
from maskllm.learning.blockwise.journal import LOOK_EVERY
from maskllm.learning.costs import GIB
from maskllm.learning.plan import gpu_memory
from maskllm.masks.load import apply_with_weights
from maskllm.model.placement import placed

NOT_OPTIONS = ("shapes", "depths", "cap", "seq_len")
ON_GPU = DEVICE.type == "cuda"

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("shapes", nargs="+", choices=SHAPES)
parser.add_argument("--depths", nargs="+", type=int, default=[2, 4])
parser.add_argument("--cap", type=float, default=24, help="GiB that torch may take of the GPU")
parser.add_argument("--update-weights", action="store_true")
parser.add_argument("--prior", default="sparsegpt", choices=METHODS)
parser.add_argument("--seq-len", type=int, default=2048)
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--steps", type=int, default=30, choices=range(30, 10_000, LOOK_EVERY), metavar="TENS")
parser.add_argument("--block-windows", type=int, default=16)
parser.add_argument("--eval-windows", type=int, default=8)


def now():
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def peak():
    """The most GiB of tensors since the last call."""
    gc.collect()
    if not ON_GPU:
        return float("nan")
    most = torch.cuda.max_memory_allocated()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return most / GIB


def measure(shape, depth, args):
    options = LearnOptions(
        recipe="blockwise", **{k: v for k, v in vars(args).items() if k not in NOT_OPTIONS}
    )
    model, looks = random_model(shape, depth), []

    def look():
        looks.append(now())
        return False

    windows = max(options.calibration_samples, options.block_windows)
    splits = random_splits(model, args.seq_len, windows, options.eval_windows)
    peak()
    plan = check_run(model.config, options, args.seq_len, room := gpu_memory(DEVICE) if ON_GPU else None)
    prior = make_prior(model, splits, options).for_run(model, options)
    peaks = [peak()]
    learned = learn(model, splits, prior, options, should_stop=look)
    peaks.append(peak())
    with placed(model, DEVICE, by_blocks=True):
        apply_with_weights(model, learned.mask, learned.weights)
        perplexity(model, splits.test)
    peaks.append(peak())

    # Learning looks up every few steps, and at the end of a block.
    begun, *within, ended = looks[-1 - args.steps // LOOK_EVERY :]
    step = min(b - a for a, b in pairwise(within)) / LOOK_EVERY
    longer = check_run(model.config, options.section(LearnOptions, steps=2 * args.steps), args.seq_len, room)
    planned_step = (longer.h100_hours - plan.h100_hours) * 3600 / args.steps / depth
    times = 1000 * step, 1000 * planned_step, ended - begun, plan.h100_hours * 3600 / depth
    return shape, depth, *peaks, plan.memory / GIB, f"{plan.memory / GIB / max(peaks) - 1:+.0%}", *times


def main(args):
    if ON_GPU:
        torch.cuda.set_per_process_memory_fraction(min(args.cap * GIB / torch.cuda.mem_get_info()[1], 1.0))
    rows = []
    for shape in args.shapes:
        torch.compiler.reset()
        for depth in args.depths:
            rows.append(measure(shape, depth, args))
            print(rows[-1], flush=True)
    print(
        f"\n{args.steps} steps of {args.batch_size} x {args.seq_len} tokens, {args.cap:g} GiB of {HARDWARE}"
    )
    memory = "Prior GiB", "Learning GiB", "Scoring GiB", "Planned GiB", "Error"
    print(table(["Shape", "Blocks", *memory, "Step ms", "Planned", "Block s", "Planned"], rows))


if __name__ == "__main__":
    main(parser.parse_args())
