"""Time a layer of packed experts against vLLM's dense FP8 and int4 kernels. It needs a Hopper GPU.

Each side gets the tokens and their routing, and gives the weighted sum. The peers are built as vLLM builds
them from a compressed-tensors checkpoint. Triton is timed with vLLM's settings and with several more.

python benchmarks/experts.py [--models qwen3-30b mixtral] [--tokens 1 16 512] [--formats packed-int4]
"""

import argparse
import gc
import os
import statistics
from contextlib import nullcontext
from functools import partial
from itertools import cycle

import torch
from sparse_linear import GPU, PEER_GROUP, random_experts
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import override_config
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.v1.worker.workspace import init_workspace_manager

from maskllm.io.tables import table
from maskllm.kernels.sparse_linear.experts import sparse_experts
from maskllm.model.weight_format import FP8_DYNAMIC, INT4, WEIGHT_FORMATS

# Experts, hidden size, width, and experts a token. The variants were chosen on the first two.
MODELS = {
    "qwen3-30b": (128, 2048, 768, 8),
    "mixtral": (8, 4096, 14336, 2),
    "granite-1b": (32, 1024, 512, 8),
    "qwen3-235b-tp4": (128, 4096, 384, 8),
    "mixtral-tp4": (8, 4096, 3584, 2),
}
FP8_SCHEME = {
    "format": "float-quantized",
    "weights": {"num_bits": 8, "type": "float", "strategy": "channel"},
    "input_activations": {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True},
}
INT4_SCHEME = {
    "format": "pack-quantized",
    "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": PEER_GROUP},
}
PEERS = {
    FP8_DYNAMIC.name: (FP8_SCHEME, ["cutlass", "triton"]),
    INT4.name: (INT4_SCHEME, ["humming indexed", "humming grouped", "marlin"]),
}
# Winners in the files that vLLM ships for these and similar shapes, for short runs and for long ones.
TRITON_KEYS = "BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages"
TRITON_SHORT = (
    (16, 64, 128, 1, 4, 4),
    (16, 128, 128, 16, 4, 3),
    (64, 128, 256, 1, 4, 4),
    (64, 128, 128, 16, 4, 4),
)
TRITON_LONG = (64, 128, 128, 16, 4, 4), (128, 128, 128, 1, 8, 3), (128, 256, 128, 32, 8, 4)


def random_call(tokens, experts, hidden, k, skew):
    """An expert's share of the tokens is log-normal, and `skew` is the logarithm's standard deviation."""
    liking = torch.empty(experts, device=GPU).log_normal_(0, skew)
    ids = torch.multinomial(liking.expand(tokens, -1), k).int()
    x = torch.randn(tokens, hidden, device=GPU, dtype=torch.bfloat16)
    return x, ids, torch.rand(tokens, k, device=GPU).softmax(1)


def peer_layer(scheme, name, experts, hidden, width, k):
    config, (backend, _, kind) = VllmConfig(), name.partition(" ")
    config.kernel_config.moe_backend, os.environ["VLLM_HUMMING_MOE_GEMM_TYPE"] = backend, kind
    config.scheduler_config.max_num_batched_tokens = 8192
    entry = {"format": scheme["format"], "config_groups": {"all": scheme | {"targets": ["Linear"]}}}
    alone = {"tp_size": 1, "dp_size": 1, "pcp_size": 1, "params_dtype": torch.bfloat16, "prefix": "experts"}
    with set_current_vllm_config(config):
        method = compressed_tensors.CompressedTensorsConfig.from_config(entry)
        with GPU:
            layer = FusedMoEFactory(experts, k, hidden, width, quant_config=method, **alone).routed_experts
        for parameter in layer.parameters():
            if parameter.dtype == torch.int32:
                parameter.data.random_(-(2**31), 2**31)
            elif parameter.dtype == torch.float8_e4m3fn:
                parameter.data.copy_(torch.randn(parameter.shape[1:], device=GPU).mul(64).to(parameter.dtype))
            else:
                parameter.data.fill_(0.005 if scheme is INT4_SCHEME else 0.0003)
        layer.quant_method.process_weights_after_loading(layer)
    return layer


def run_peer(settings, x, layer, ids, weights):
    with (
        override_config(dict(zip(TRITON_KEYS, settings, strict=True), SPLIT_K=1))
        if settings
        else nullcontext()
    ):
        return layer.quant_method.apply(layer, x, weights, ids, None, None)


def captured(run, layers, calls, pool):
    """A CUDA graph of all the calls, which take the layers in turn. The first pass compiles and tunes."""
    graph = torch.cuda.CUDAGraph()
    for layer in layers:
        run(calls[0][0], layer, *calls[0][1:])
    torch.cuda.synchronize()
    graph.capture_begin(pool)
    for (x, ids, weights), layer in zip(calls, cycle(layers)):
        run(x, layer, ids, weights)
    graph.capture_end()
    return graph


def microseconds(graphs, calls):
    """Each name's fastest graph, by its median of 5 rounds. They take turns, so that heat favours none."""
    events = {graph: [] for group in graphs.values() for graph in group}
    for graph in list(events) * 6:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(100_000)  # while the launch queues up
        start.record()
        graph.replay()
        end.record()
        events[graph].append((start, end))
    end.synchronize()
    medians = {g: statistics.median(a.elapsed_time(b) for a, b in pairs[1:]) for g, pairs in events.items()}
    return {name: 1000 * min(map(medians.get, group)) / calls for name, group in graphs.items()}


def compare(layers, calls, peer_graphs, pool):
    rows = []
    for tokens, graphs in peer_graphs.items():
        ours = captured(sparse_experts, layers, calls[tokens], pool)
        times = microseconds(graphs | {"ours": [ours]}, len(calls[tokens]))
        rows.append([tokens, *times.values(), min(times[name] for name in graphs) / times["ours"]])
    return table(["Tokens", *(f"{name}, µs" for name in times), "Speed-up"], rows[::-1])


def time_model(model, format, token_counts, skew):
    experts, hidden, width, k = MODELS[model]
    # Other routing, or other layers, keep the weights out of the L2 cache.
    copies = 1 + 3 * torch.cuda.get_device_properties(GPU).L2_cache_size // (
        experts * hidden * width * 5 // 4
    )
    calls = {  # the largest first, so that vLLM's workspace never moves
        tokens: [
            random_call(tokens, experts, hidden, k, skew)
            for _ in range(max(8, copies) if tokens <= 512 else 3)
        ]
        for tokens in sorted(token_counts, reverse=True)
    }
    (scheme, names), pool = PEERS[format], torch.cuda.graph_pool_handle()
    peers = {name: [peer_layer(scheme, name, *MODELS[model]) for _ in range(copies)] for name in names}
    largest, graphs = calls[max(calls)][0], {tokens: {} for tokens in calls}
    for layers in peers.values():
        run_peer(None, largest[0], layers[0], *largest[1:])
    for tokens, named in graphs.items():
        for name, layers in peers.items():
            more = () if name != "triton" else TRITON_LONG if tokens * k >= 32 * experts else TRITON_SHORT
            named[name] = [
                captured(partial(run_peer, each), layers, calls[tokens], pool) for each in (None, *more)
            ]
    layers = [random_experts(WEIGHT_FORMATS[format], experts, hidden, width) for _ in range(copies)]
    print(f"\n{model}, {format}\n{compare(layers, calls, graphs, pool)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--formats", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 64, 256, 512, 4096])
    parser.add_argument("--skew", type=float, default=0.5, help="0.01 routes evenly.")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    init_workspace_manager(torch.device("cuda", 0))
    torch.manual_seed(0)
    with torch.cuda.stream(torch.cuda.Stream()), set_forward_context(None, VllmConfig()), torch.no_grad():
        for model in arguments.models:
            for format in arguments.formats:
                time_model(model, format, arguments.tokens, arguments.skew)
                gc.collect()  # vLLM's layers lie in cycles
                torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
