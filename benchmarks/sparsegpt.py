"""SparseGPT's time and GPU memory on Llama-2-7B shapes with random weights, beside the plain column loop.

    python benchmarks/sparsegpt.py

Both start and end with the model in host memory, and include the calibration passes and the transfers.
The plain loop is slow, so it runs on --peer-layers blocks and its time for them is scaled.
"""

import argparse
import copy
import time

import numpy as np
import torch
from shapes import DEVICE, HARDWARE, SHAPES, random_model

from maskllm import oneshot
from maskllm.config.prune import PruneOptions
from maskllm.data import token_samples
from maskllm.io.tables import table


def prunable_model(shape, layers):
    """Pruning writes to the weights, so each block needs its own."""
    model = random_model(shape, layers)
    for weight in model.model.layers.parameters():
        weight.data = weight.data.clone()
    return model


def plain_solve(weight, hessian, columns=128):
    """The paper's algorithm for 2:4, as it is usually written."""
    w = weight.float()
    hessian.diagonal().add_(0.01 * hessian.diagonal().mean())
    u = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(hessian)), upper=True)
    for start in range(0, w.shape[1], columns):
        now = slice(start, start + columns)
        block, local = w[:, now].clone(), u[now, now]
        errors, pruned = torch.zeros_like(block), torch.zeros_like(block, dtype=torch.bool)
        for j in range(block.shape[1]):
            if j % 4 == 0:
                scores = (block[:, j : j + 4] / local.diagonal()[j : j + 4]) ** 2
                pruned.scatter_(1, j + scores.topk(2, largest=False).indices, True)
            error = block[:, j] * pruned[:, j] / local[j, j]
            block[:, j:].addr_(error, local[j, j:], alpha=-1)
            errors[:, j] = error
        w[:, now] = block.masked_fill(pruned, 0)
        w[:, start + columns :] -= errors @ u[now, start + columns :]
    return w


@torch.no_grad()
def plain_prune(model, blocks, ids):
    """A float32 Hessian for each layer, and the column loop. Returns the seconds that the blocks took."""
    hidden = [model.model.embed_tokens(batch).to(DEVICE) for batch in ids.split(4)]
    rotary = model.model.rotary_emb(hidden[0], torch.arange(ids.shape[1], device=DEVICE)[None])
    start = now()
    for block in blocks:
        block.to(DEVICE)
        linears = [m for m in block.modules() if isinstance(m, torch.nn.Linear)]
        hessians = {m: torch.zeros(m.in_features, m.in_features, device=DEVICE) for m in linears}

        def observe(module, args, hessians=hessians):
            x = args[0].flatten(0, 1).float()
            hessians[module].addmm_(x.T, x)

        hooks = [m.register_forward_pre_hook(observe) for m in linears]
        for x in hidden:
            block(x, position_embeddings=rotary)
        for hook in hooks:
            hook.remove()
        for m in linears:
            m.weight.copy_(plain_solve(m.weight, hessians.pop(m)))
        for i, x in enumerate(hidden):
            hidden[i] = block(x, position_embeddings=rotary)
        block.cpu()
    return now() - start


def now():
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gigabytes():
    """The most that the allocator has held since the last call."""
    if DEVICE.type != "cuda":
        return None
    peak = torch.cuda.max_memory_reserved() / 1e9
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return peak


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--layers", type=int, default=32)
parser.add_argument("--peer-layers", type=int, default=1)
parser.add_argument("--shape", choices=SHAPES, default="llama-2-7b")
parser.add_argument("--samples", type=int, default=128)
parser.add_argument("--seq-len", type=int, default=2048)
args = parser.parse_args()

torch.manual_seed(0)
tokens = np.random.default_rng(0).integers(SHAPES[args.shape][-1], size=args.samples * args.seq_len)
samples = token_samples(tokens, args.seq_len, None)
ids = samples.batch(0, args.samples).input_ids
options = PruneOptions(method="sparsegpt", update_weights=True, calibration_samples=args.samples)

# Both sides first load their GPU libraries and kernels on a small model, off the clock.
small = prunable_model("smollm2-135m" if DEVICE.type == "cuda" else "tiny", 1)
few = token_samples(tokens[: 4 * args.seq_len] % small.config.vocab_size, args.seq_len, None)
plain_prune(small, copy.deepcopy(small.model.layers), few.batch(0, 4).input_ids)
oneshot.prune(small, few, options, DEVICE)

model = prunable_model(args.shape, args.layers)
results = []
for name, tf32 in ("plain column loop, TF32 products", True), ("plain column loop", False):
    torch.backends.cuda.matmul.allow_tf32 = tf32
    blocks = copy.deepcopy(model.model.layers[: args.peer_layers])
    peak_gigabytes()
    seconds = plain_prune(model, blocks, ids) * args.layers / len(blocks)
    results.insert(0, (f"{name} ({len(blocks)} of {args.layers} blocks, scaled)", seconds, peak_gigabytes()))
    print(results[0], flush=True)

start = now()
oneshot.prune(model, samples, options, DEVICE)
ours = now() - start
results.insert(0, (f"maskllm (all {args.layers} blocks)", ours, peak_gigabytes()))

print(f"\n{HARDWARE}, {args.shape}, {args.samples} x {args.seq_len} tokens")
header = ["SparseGPT, 2:4", "Seconds", "Time over maskllm's", "Peak GPU memory, GB"]
print(table(header, [(name, seconds, seconds / ours, peak) for name, seconds, peak in results]))
pairs = zip(blocks[0].self_attn.parameters(), model.model.layers[0].self_attn.parameters(), strict=True)
agreement = np.mean([((a == 0) == (b == 0)).float().mean().item() for a, b in pairs])
print(f"The two masks agree on {agreement:.1%} of the first block's attention weights.")
