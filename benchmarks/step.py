"""The time of a mask-learning step beside dense training and the textbook form.

    python benchmarks/step.py [--deepspeed]

Dense training and the textbook form are timed without any optimizer. The textbook form does not fit at full
depth, so it is compared with ours on --textbook-layers blocks.
"""

import argparse
import gc
import os
import statistics
import tempfile
import time
from contextlib import ExitStack

import torch
import torch.distributed as dist
import torch.nn.functional as F
from shapes import DEVICE, HARDWARE, SHAPES, random_model, random_splits
from torch.nn.utils import parametrize

from maskllm.config.learn import LearnOptions
from maskllm.io.tables import table
from maskllm.learning.parallel.ranks import Group
from maskllm.learning.plan import make_plan
from maskllm.learning.recipes import RECIPES
from maskllm.learning.trainer import Trainer
from maskllm.model.layers import prunable_layers
from maskllm.model.patterns import Pattern

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--shape", choices=SHAPES, default="llama-2-7b")
parser.add_argument("--recipe", choices=RECIPES, default="auto")
parser.add_argument("--layers", type=int)
parser.add_argument("--textbook-layers", type=int, default=8)
parser.add_argument("--seq-len", type=int, default=4096)
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--repeats", type=int, default=2)
parser.add_argument("--deepspeed", action="store_true", help="also run our step through DeepSpeed")
args = parser.parse_args()
ON_GPU = DEVICE.type == "cuda"


def seconds(work, warm_up, calls=1):
    warm_up()
    times = []
    for _ in range(args.repeats):
        if ON_GPU:
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if ON_GPU:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)


class Textbook(torch.nn.Module):
    """Fresh noise and autograd in every forward pass, with the pattern table as one 2-D product."""

    def __init__(self, weight):
        super().__init__()
        self.logits = torch.nn.Parameter(0.01 * torch.randn(weight.numel() // 4, 6, device=DEVICE).bfloat16())
        self.table = Pattern(2, 4).table().to(weight)

    def forward(self, weight):
        masked = weight * (F.gumbel_softmax(self.logits * 100, tau=4) @ self.table).view_as(weight)
        self.kept = masked.square().sum()
        return masked


def peer_step(layers, textbook):
    model = random_model(args.shape, layers).to(DEVICE)
    ids = random_splits(model, args.seq_len).train.batch(0, args.batch_size).input_ids.to(DEVICE)
    masks = []

    def loss(hidden, window):
        return F.cross_entropy(model.lm_head(hidden[0, :-1]).float(), window[0, 1:])

    for layer in prunable_layers(model):
        if textbook:
            masks.append(Textbook(layer.weight))
            parametrize.register_parametrization(layer.module, "weight", masks[-1], unsafe=True)
        else:
            layer.weight.requires_grad_()
    if ON_GPU and not textbook:
        loss = torch.compile(loss, dynamic=False)
        for block in model.model.layers:
            block.compile(dynamic=False)

    def step(windows=ids):
        for window in windows.split(1):
            hidden = model.model(window, use_cache=False).last_hidden_state
            (loss(hidden, window) - 1e-5 * sum(mask.kept for mask in masks)).backward()

    return seconds(step, lambda: step(ids[:2]))


def our_step(layers, loss, host=None):
    model = random_model(args.shape, layers)
    options = LearnOptions(recipe=args.recipe, loss=loss, batch_size=args.batch_size, micro_batch=1)
    pruned, batch = prunable_layers(model), random_splits(model, args.seq_len).train.batch(0, args.batch_size)
    plan = make_plan(model, pruned, options, args.seq_len, torch.cuda.mem_get_info()[1] if ON_GPU else None)
    with ExitStack() as undo:
        trainer = Trainer(model, pruned, options, plan, DEVICE, batch, undo, host)
        trainer.optimizer.masks.logits.random_(-500, 500)
        first = random_splits(model, args.seq_len).train.batch(0, 1)
        result = seconds(lambda: trainer.step(1, batch), lambda: trainer.step(0, first))
    print(f"  {plan}", flush=True)
    return result


def measure(name, function, *arguments, **keywords):
    times[name] = function(*arguments, **keywords)
    print(f"{name}: {times[name]:.3f} s", flush=True)
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


times, few = {}, f"{args.textbook_layers} blocks"
measure("maskllm, next-token", our_step, args.layers, "next-token")
measure("dense, compiled", peer_step, args.layers, textbook=False)
measure("maskllm, distillation", our_step, args.layers, "distill")
measure(f"maskllm, {few}", our_step, args.textbook_layers, "next-token")
measure(f"textbook, {few}", peer_step, args.textbook_layers, textbook=True)
pairs = [
    ("maskllm, next-token", "dense, compiled"),
    ("maskllm, distillation", "maskllm, next-token"),
    (f"textbook, {few}", f"maskllm, {few}"),
]
if args.deepspeed:
    os.environ.update(RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("nccl" if ON_GPU else "gloo", f"file://{folder}/store", rank=0, world_size=1)
        measure("maskllm through DeepSpeed", our_step, args.layers, "next-token", Group())
        dist.destroy_process_group()
    pairs.append(("maskllm through DeepSpeed", "maskllm, next-token"))

print(f"\n{args.shape}, a step of {args.batch_size} x {args.seq_len} tokens, {HARDWARE}")
rows = [(a, times[a], b, times[b], f"{times[a] / times[b]:.3f}") for a, b in pairs]
print(table(["Step", "Seconds", "Peer", "Seconds", "Ratio"], rows))
