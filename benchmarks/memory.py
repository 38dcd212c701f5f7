"""Peak GPU memory and speed of a real `learn` at full depth, beside what `maskllm plan` expects.

python benchmarks/memory.py llama-2-7b llama-3-8b llama-3.2-1b
python benchmarks/memory.py llama-3.2-1b --workers 2 --tensor-parallel 2

The measured memory is the first worker's: the peak of its tensors, and what NCCL holds beside them.
Workers share a GPU if there are too few. NCCL then talks over loopback, and the speed means nothing.
"""

import argparse
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from shapes import HARDWARE, SHAPES, magnitude_mask, random_model, random_splits

from maskllm.config.export import FORMATS
from maskllm.config.learn import LearnOptions
from maskllm.io.tables import table
from maskllm.learning import Interrupted, Prior, check_run, learn
from maskllm.learning.costs import GIB
from maskllm.learning.plan import gpu_memory
from maskllm.learning.recipes import RECIPES

NOT_OPTIONS = ("shapes", "layers", "seq_len")

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("shapes", nargs="+", choices=SHAPES)
parser.add_argument("--recipe", choices=RECIPES, default="auto")
parser.add_argument("--update-weights", action="store_true")
parser.add_argument("--format", default="hf", choices=FORMATS)
parser.add_argument("--layers", type=int)
parser.add_argument("--seq-len", type=int, default=4096)
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--micro-batch", type=int)
parser.add_argument("--workers", type=int, default=1)
parser.add_argument("--tensor-parallel", type=int, default=1)
parser.add_argument("--compile", action=argparse.BooleanOptionalAction)
args = parser.parse_args()


def join(rank, folder):
    """The bytes that NCCL takes once and never gives back."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(args.workers))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    if args.workers > torch.cuda.device_count():  # NCCL refuses two ranks on one GPU of a host
        os.environ["NCCL_HOSTID"] = str(rank)
    one = torch.ones(1, device="cuda")
    before = beside_tensors()
    dist.init_process_group("nccl", Path(folder, "store").as_uri(), rank=rank, world_size=args.workers)
    dist.all_reduce(one, group=(trial := dist.new_group()))
    torch.cuda.synchronize()
    dist.destroy_process_group(trial)
    return beside_tensors() - before


def leave():
    """The bytes of NCCL's buffers."""
    before = beside_tensors()
    dist.destroy_process_group()
    return before - beside_tensors()


def beside_tensors():
    """The GPU's bytes that this process holds outside torch's allocator."""
    import pynvml

    pynvml.nvmlInit()
    torch.cuda.synchronize()
    gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties().uuid}")
    held = {each.pid: each.usedGpuMemory for each in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)}
    return held[os.getpid()] - torch.cuda.memory_reserved()


def measure(rank, shape, folder, rows):
    torch.manual_seed(0)  # every worker makes the same model
    model, distributed = random_model(shape, args.layers), args.workers > 1
    options = LearnOptions(validate_every=3, **{k: v for k, v in vars(args).items() if k not in NOT_OPTIONS})
    splits, prior, ends = random_splits(model, args.seq_len), magnitude_mask(model), []
    torch.cuda.set_device(rank % torch.cuda.device_count())
    plan = check_run(model.config, options, args.seq_len, gpu_memory(torch.device("cuda")))
    nccl = join(rank, folder) if distributed else 0
    torch.cuda.reset_peak_memory_stats()

    def after_step():
        torch.cuda.synchronize()
        ends.append(time.perf_counter())
        return len(ends) == 3  # the third step ends with a validation

    with suppress(Interrupted):
        learn(model, splits, Prior(prior), options, distributed=distributed, should_stop=after_step)
    peak, held = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    nccl += leave() if distributed else 0
    step_tokens = args.batch_size * args.seq_len
    speed = 2 * step_tokens / (ends[2] - ends[0]) / args.workers
    expected = options.steps * step_tokens / plan.h100_hours / 3600
    memory = plan.memory / GIB, peak / GIB, nccl / GIB, f"{plan.memory / (peak + nccl) - 1:+.1%}", held / GIB
    if rank == 0:
        speeds = round(speed), round(expected), 2e9 / speed / 3600
        rows.put((shape, plan.micro_batch, plan.recompute, *memory, *speeds))


def main():
    results, rows = torch.multiprocessing.get_context("spawn").SimpleQueue(), []
    for shape in args.shapes:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(measure, (shape, folder, results), args.workers)
        rows.append(results.get())
        print(rows[-1], flush=True)
    layout = f"{args.workers} workers, tensor parallel {args.tensor_parallel}"
    print(
        f"\n--recipe {args.recipe}, steps of {args.batch_size} x {args.seq_len} tokens, {layout}, {HARDWARE}"
    )
    header = ["Shape", "Micro-batch", "Recomputed", "Planned GiB", "Tensors GiB", "NCCL GiB", "Error"]
    print(table([*header, "Reserved GiB", "Tokens/s a GPU", "Planned", "GPU hours for 2B tokens"], rows))


if __name__ == "__main__":
    main()
