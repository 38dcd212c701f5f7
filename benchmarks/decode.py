"""Tokens a second of a Llama-3-8B-shaped model with random weights: dense, packed and cuSPARSELt.

All run the same greedy decoding step in a CUDA graph, built as a serving engine builds it: fused qkv
and gate/up layers, fused norms, flash attention. The step is replayed at one position.

python benchmarks/decode.py [--batches 1 16 64] [--contexts 256 2048]
"""

import argparse
import copy
from functools import partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from sparse_linear import GPU, SHAPES, packed_weight, random_weight, tuned_cusparselt
from torch.nn.attention import SDPBackend, sdpa_kernel

from maskllm.bench.timing import seconds
from maskllm.kernels import kernel_name, sparse_linear
from maskllm.tables import table

LAYERS, WIDTH, INNER, HEADS, KV_HEADS, HEAD, VOCABULARY = 32, 4096, 14336, 32, 8, 128, 128256
empty = partial(torch.empty, device=GPU, dtype=torch.bfloat16)
randn = partial(torch.randn, device=GPU, dtype=torch.bfloat16)


@triton.jit
def add_and_norm(residual, update, gain, out, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    x = tl.load(residual + at).to(tl.float32) + tl.load(update + at)
    tl.store(residual + at, x)
    tl.store(out + at, x * tl.rsqrt(tl.sum(x * x) / WIDTH + 1e-5) * tl.load(gain + tl.arange(0, WIDTH)))


@triton.jit
def rotate_and_cache(qkv, cache, context, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD: tl.constexpr):
    """Rotates q in place and k; k and v go to the last position of cache [batch, 2 * KV_HEADS, context]."""
    row, head, pair = tl.program_id(0), tl.program_id(1), tl.arange(0, HEAD // 2)
    at = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * HEAD + pair
    low, high = tl.load(at), tl.load(at + HEAD // 2)
    angle = (context - 1) * tl.exp(-13.1224 * 2 / HEAD * pair) * (head < HEADS + KV_HEADS)  # ln 500,000
    if head >= HEADS:
        at = cache + ((row * 2 * KV_HEADS + head - HEADS + 1) * context - 1) * HEAD + pair
    tl.store(at, low * tl.cos(angle) - high * tl.sin(angle))
    tl.store(at + HEAD // 2, high * tl.cos(angle) + low * tl.sin(angle))


@triton.jit
def gate(both, out, INNER: tl.constexpr):
    row, column = tl.program_id(0), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    x = tl.load(both + row * 2 * INNER + column).to(tl.float32)
    tl.store(out + row * INNER + column, x * tl.sigmoid(x) * tl.load(both + (row * 2 + 1) * INNER + column))


def step(tokens, caches, layers, linear, embedding, head, gain):
    batch = len(tokens)
    residual, update = torch.zeros_like(x := F.embedding(tokens, embedding)), x

    def norm(update):
        add_and_norm[(batch,)](residual, update, gain, out := empty(batch, WIDTH), WIDTH, num_warps=8)
        return out

    for cache, weights in zip(caches, layers, strict=True):
        qkv = linear(norm(update), weights, 0)
        grid = batch, HEADS + 2 * KV_HEADS
        rotate_and_cache[grid](qkv, cache, cache.shape[2], HEADS, KV_HEADS, HEAD, num_warps=1)
        # The queries that share a key head stand in for positions, so that each key is read once.
        q = qkv[:, :WIDTH].view(batch, KV_HEADS, HEADS // KV_HEADS, HEAD)
        attended = F.scaled_dot_product_attention(q, *cache.chunk(2, dim=1)).reshape(batch, WIDTH)
        both = linear(norm(linear(attended, weights, 1)), weights, 2)
        gate[batch, INNER // 1024](both, inner := empty(batch, INNER), INNER)
        update = linear(inner, weights, 3)
    tokens.copy_(F.linear(norm(update), head).argmax(-1))


def dense(x, weights, index):
    return F.linear(x, weights[index])


def packed(x, weights, index):
    values, meta, scale = weights[index]
    return sparse_linear(x, values, meta, None, SHAPES[index][0], scale)


def cusparselt(x, weights, index, tuned={}):  # noqa: B006
    rows = len(x)
    if (rows, index) not in tuned:
        tuned[rows, index] = tuned_cusparselt(x, weights[index])
    x = F.pad(x, (0, 0, 0, -rows % 16)) if rows % 16 else x
    return tuned[rows, index](weights[index], dense_B=x.T).T[:rows].contiguous()


FORMS = {
    "dense": (dense, torch.clone),
    "packed": (packed, packed_weight),
    "packed fp8": (packed, partial(packed_weight, fp8=True)),
    "cuSPARSELt": (cusparselt, torch._cslt_compress),
}


def measure(form, cases):
    linear, convert = FORMS[form]
    before = torch.cuda.memory_allocated()
    torch.manual_seed(0)
    first = [convert(random_weight(*shape)) for shape in SHAPES]
    layers = [first] + [copy.deepcopy(first) for _ in range(LAYERS - 1)]
    rest = randn(VOCABULARY, WIDTH), randn(VOCABULARY, WIDTH) * 0.02, empty(WIDTH).fill_(1)
    memory, rates = torch.cuda.memory_allocated() - before, {}
    for context, batch in cases:
        caches = [randn(batch, 2 * KV_HEADS, context, HEAD) for _ in range(LAYERS)]
        tokens = torch.randint(VOCABULARY, (batch,), device=GPU)
        work = partial(step, tokens, caches, layers, linear, *rest)
        rates[context, batch] = batch / seconds(work, GPU, repeats=15)
        assert caches[-1].isfinite().all()
        del caches, work
    return memory, rates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 64])
    parser.add_argument("--contexts", type=int, nargs="+", default=[256, 2048])
    parser.add_argument("--no-peer", action="store_true", help="Skip cuSPARSELt, whose tuning is slow.")
    arguments = parser.parse_args()
    cases = [(context, batch) for context in arguments.contexts for batch in arguments.batches]
    memory, rates = {}, {}
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        for form in list(FORMS)[: -1 if arguments.no_peer else None]:
            memory[form], rates[form] = measure(form, cases)
    sparse = list(rates)[1:]
    rows = [
        [*case, *(round(rates[form][case]) for form in ("dense", "packed"))]
        + [rates[form][case] / rates["dense"][case] for form in sparse]
        for case in cases
    ]
    print(f"{kernel_name(GPU, torch.bfloat16)}, torch {torch.__version__}")
    header = ["Context", "Batch", "Dense tokens/s", "Packed tokens/s"]
    print(table(header + [f"Speed-up, {form}" for form in sparse], rows))
    for form, size in memory.items():
        print(f"Weights, {form}: {size / 1e9:.2f} GB ({size / memory['dense']:.1%})")


if __name__ == "__main__":
    main()
