"""One token's attention to a cache, as own replies need it: our kernel beside PyTorch's masked one.

python benchmarks/cached_attention.py
"""

import argparse
from functools import partial

import torch
from shapes import DEVICE, HARDWARE
from triton.testing import do_bench_cudagraph

from maskllm.io.tables import table
from maskllm.kernels.cached_attention import fused, reference

HEADS = {  # of queries, of keys, and their width
    "SmolLM2-360M": (15, 5, 64),
    "SmolLM2-1.7B": (32, 32, 64),
    "Llama-3-8B": (32, 8, 128),
}
CACHES = [(16, 512), (384, 224), (64, 2048)]  # rows and slots
SEEN = 0.75  # of the slots; the rest are padding, or not yet written


def milliseconds(heads, shared, width, rows, slots):
    query = torch.randn(rows, heads, 1, width, device=DEVICE, dtype=torch.bfloat16)
    keys, values = torch.randn(2, rows, shared, slots, width, device=DEVICE, dtype=query.dtype)
    seen = (torch.arange(slots, device=DEVICE) < SEEN * slots).repeat(rows, 1, 1)
    calls = (partial(kind.attend, query, keys, values, seen, width**-0.5) for kind in (reference, fused))
    return [do_bench_cudagraph(call, return_mode="median") for call in calls]  # as the sampler runs them


def main():
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    found = {
        (name, *cache): milliseconds(*heads, *cache) for name, heads in HEADS.items() for cache in CACHES
    }
    rows = [(*case, 1000 * stock, 1000 * ours, stock / ours) for case, (stock, ours) in found.items()]
    print(HARDWARE)
    print(table(["Heads of", "Rows", "Slots", "PyTorch, µs", "Ours, µs", "Speed-up"], rows))


if __name__ == "__main__":
    main()
