"""`vllm bench serve` against `maskllm serve`, and against bare `vllm serve` with the same engine settings.

Both servers start together and stay up. They take turns, so that a machine whose speed drifts slows both
alike. With no --model, the model has Llama-3-8B's shapes and random weights, in --form.

python benchmarks/serving.py [--model DIR | --form packed-fp8-dynamic] [--clients 16 200]
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path

import httpx
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from vllm_speed import CONFIG, FORMS

from maskllm.io.tables import table

CONTEXT, CACHE_BYTES = 1024, 10 << 30 if torch.cuda.is_available() else 2 << 30
os.environ |= {
    "MASKLLM_API_KEY": "",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # else both servers wait for one nvcc, and are ready together
    "GLOO_SOCKET_IFNAME": "lo",
}


def save_shapes(folder, form):
    """A config, and a tokenizer with a word for each of its tokens."""
    config = CONFIG | ({"quantization_config": FORMS[form]} if FORMS[form] else {})
    Path(folder, "config.json").write_text(json.dumps(config))
    words = Tokenizer(models.WordLevel({f"w{id}": id for id in range(CONFIG["vocab_size"])}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1").save_pretrained(folder)
    return folder


def commands(model, random_weights):
    engine = {"kv_cache_memory_bytes": CACHE_BYTES, "gpu_memory_utilization": 0.2}  # the two share the GPU
    engine |= {"load_format": "dummy"} if random_weights else {}
    ours = [sys.executable, "-m", "ray_jobs", "serve", "--model", model, "--max-context", CONTEXT]
    bare = ["vllm", "serve", model, "--max-model-len", CONTEXT, "--generation-config", "vllm"]
    bare += [f"--{name.replace('_', '-')}={value}" for name, value in engine.items()]
    bare += ["--disable-uvicorn-access-log"] + ["--enforce-eager"] * (not torch.cuda.is_available())
    return {"vllm serve": bare, "maskllm serve": [*ours, "--vllm-args", json.dumps(engine)]}


@contextmanager
def server(command):
    """Gives its URL, and a function that says whether it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, words = f"http://127.0.0.1:{port}", [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]

    def ready():
        if process.poll() is not None:
            sys.exit(Path(log.name).read_text())
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health", timeout=0.5).is_success

    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(words, stdout=log, stderr=log) as process:
        try:
            yield url, ready
        finally:
            process.terminate()


def bench(url, model, clients, requests, tokens, seed):
    from vllm.benchmarks import serve
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    serve.add_cli_args(parser := FlexibleArgumentParser())
    flags = ["--base-url", url, "--model", model, "--max-concurrency", clients, "--num-prompts", requests]
    flags += ["--dataset-name", "random", "--random-input-len", tokens // 2, "--random-output-len", tokens]
    flags += ["--ignore-eos", "--seed", seed, "--disable-tqdm"]
    with redirect_stdout(sys.stderr):
        found = serve.main(parser.parse_args(list(map(str, flags))))
    if found["completed"] != requests:
        sys.exit(f"{url} answered {found['completed']} of {requests} requests.")
    return found["output_throughput"], found["median_ttft_ms"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a folder or hub name, packed or not")
    parser.add_argument("--form", choices=[x for x in FORMS if x != "dense-fp8"], default="dense-bf16")
    parser.add_argument("--clients", type=int, nargs="+", default=[16, 200])
    parser.add_argument("--tokens", type=int, default=256, help="of a reply; a prompt has half as many")
    parser.add_argument("--rounds", type=int, default=3, help="in each, a client sends two requests")
    args = parser.parse_args()
    with ExitStack() as stack:
        model = args.model or save_shapes(stack.enter_context(tempfile.TemporaryDirectory()), args.form)
        began, ready_after = time.monotonic(), {}
        servers = {
            name: stack.enter_context(server(x)) for name, x in commands(model, not args.model).items()
        }
        while len(ready_after) < len(servers):
            time.sleep(0.5)
            for name in (name for name, (_, ready) in servers.items() if name not in ready_after and ready()):
                ready_after[name] = time.monotonic() - began
        print(table(["Server", "Ready after, s"], list(ready_after.items())), flush=True)
        for url, _ in servers.values():  # warms them up
            bench(url, model, max(args.clients), max(args.clients), 16, seed=0)
        for clients in args.clients:
            turns = [
                [
                    bench(url, model, clients, 2 * clients, args.tokens, clients + n)
                    for url, _ in servers.values()
                ]
                for n in range(args.rounds)
            ]
            medians = [
                list(map(statistics.median, zip(*own, strict=True))) for own in zip(*turns, strict=True)
            ]
            rows = [
                [name, x[0], x[0] / medians[0][0], x[1]] for name, x in zip(servers, medians, strict=True)
            ]
            print(table([f"{clients} clients", "Tokens/s", "Of bare", "First token, ms"], rows), flush=True)


if __name__ == "__main__":
    main()
