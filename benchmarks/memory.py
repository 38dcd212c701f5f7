"""Peak GPU memory and speed of a real `learn` at full depth, beside what `maskllm plan` expects.

python benchmarks/memory.py llama-2-7b llama-3-8b llama-3.2-1b
"""

import argparse
import gc
import time
from contextlib import suppress

import torch
from shapes import HARDWARE, SHAPES, magnitude_mask, random_model, random_splits

from maskllm.config.export import FORMATS
from maskllm.config.learn import LearnOptions
from maskllm.io.tables import table
from maskllm.learning import Interrupted, Prior, check_run, learn
from maskllm.learning.costs import GIB
from maskllm.learning.plan import gpu_memory
from maskllm.learning.recipes import RECIPES

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("shapes", nargs="+", choices=SHAPES)
parser.add_argument("--recipe", choices=RECIPES, default="auto")
parser.add_argument("--update-weights", action="store_true")
parser.add_argument("--format", default="hf", choices=FORMATS)
parser.add_argument("--layers", type=int)
parser.add_argument("--seq-len", type=int, default=4096)
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--micro-batch", type=int)
parser.add_argument("--compile", action=argparse.BooleanOptionalAction)
args = parser.parse_args()


def measure(shape):
    model = random_model(shape, args.layers)
    options = LearnOptions(
        recipe=args.recipe,
        update_weights=args.update_weights,
        format=args.format,
        batch_size=args.batch_size,
        micro_batch=args.micro_batch,
        compile=args.compile,
        validate_every=3,
    )
    splits, prior, ends = random_splits(model, args.seq_len), magnitude_mask(model), []
    plan = check_run(model.config, options, args.seq_len, gpu_memory(torch.device("cuda")))
    torch.cuda.reset_peak_memory_stats()

    def after_step():
        torch.cuda.synchronize()
        ends.append(time.perf_counter())
        return len(ends) == 3  # the third step ends with a validation

    with suppress(Interrupted):
        learn(model, splits, Prior(prior), options, should_stop=after_step)
    peak, held = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    step_tokens = args.batch_size * args.seq_len
    speed, expected = (
        2 * step_tokens / (ends[2] - ends[0]),
        options.steps * step_tokens / plan.h100_hours / 3600,
    )
    memory = plan.memory / GIB, peak / GIB, f"{plan.memory / peak - 1:+.1%}", held / GIB
    return shape, plan.micro_batch, plan.recompute, *memory, round(speed), round(expected), 2e9 / speed / 3600


rows = []
for shape in args.shapes:
    rows.append(measure(shape))
    print(rows[-1], flush=True)
    torch.compiler.reset()
    gc.collect()
print(f"\n--recipe {args.recipe}, steps of {args.batch_size} x {args.seq_len} tokens, {HARDWARE}")
header = ["Shape", "Micro-batch", "Recomputed", "Planned GiB", "Peak GiB", "Error", "Reserved GiB"]
print(table([*header, "Tokens/s", "Planned tokens/s", "Hours for 2B tokens"], rows))
