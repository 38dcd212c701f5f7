"""`maskllm serve` beside `vllm serve` with the same engine settings, through HTTP.

The servers stay up and take turns, so that a machine whose speed drifts slows both alike. With no --model,
the model has Llama-3-8B's shapes and random weights, in --form, and our server then also meets `vllm serve`
on --rival. Each client streams one reply after another. Several processes share the clients, and the last
column is the busiest one's use of a core: near 1, they are the limit, and need more --processes.

python benchmarks/serving.py [--model DIR | --form packed-fp8-dynamic --rival dense-fp8] [--clients 200 1000]
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import aiohttp
import httpx

from maskllm.io.tables import table

SHORT_TOKENS, SHORT_REQUESTS = 8, 1000  # of a classifier's reply, and the fewest of them in a round
os.environ |= {
    "MASKLLM_API_KEY": "",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # else the servers wait for one nvcc
    "GLOO_SOCKET_IFNAME": "lo",
}


def save_shapes(folder, form, blocks):
    """A config, and a tokenizer with a word for each of its tokens."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from vllm_speed import model_config

    (config := model_config("llama-3-8b", form, blocks)).save_pretrained(folder := folder / form)
    words = Tokenizer(models.WordLevel({f"w{id}": id for id in range(config.vocab_size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1").save_pretrained(folder)
    return str(folder)


def single_tokens(model):
    """Words, each with its space, that are one token long."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    words = (" " + tokenizer.decode([id]).strip() for id in range(min(5000, len(tokenizer))))
    return [x for x in words if x[1:].isalnum() and len(tokenizer.encode(x, add_special_tokens=False)) == 1]


def commands(model, form, args):
    """Ours, and then vLLM's. The cache holds --running whole sequences, so none is ever computed twice."""
    import torch
    from transformers import AutoConfig
    from vllm_speed import ENGINE_OPTIONS

    from maskllm.inference.vllm_settings import server_graphs
    from maskllm.model.attention_sizes import cached_values

    config, context = AutoConfig.from_pretrained(model), args.prompt_tokens + args.tokens + 16
    cache = args.running * context * cached_values(config) * config.dtype.itemsize
    engine = {"kv_cache_memory_bytes": cache, "gpu_memory_utilization": 0.05}  # the servers share the GPU
    engine |= {"load_format": "dummy", **ENGINE_OPTIONS.get(form, {})} if form else {}
    ours = [sys.executable, "-m", "ray_jobs", "serve", "--model", model, "--max-context", context]
    ours += ["--max-running", args.running, "--max-queue", max(args.clients)]
    bare = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--max-model-len", context]
    bare += ["--max-num-seqs", args.running, "--disable-uvicorn-access-log"]
    bare += [f"--{name.replace('_', '-')}={value}" for name, value in engine.items()]
    if torch.cuda.is_available():
        bare += ["--compilation-config", json.dumps(server_graphs(args.running))]
    else:
        bare += ["--enforce-eager"]
    return [*ours, "--vllm-args", json.dumps(engine)], bare


@contextmanager
def server(command):
    """Gives a function that waits until it is ready, and returns its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, words = f"http://127.0.0.1:{port}", [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]

    def ready():
        while process.poll() is None:
            with suppress(httpx.TransportError):
                if httpx.get(f"{url}/health").is_success:
                    return url
            time.sleep(1)
        sys.exit(Path(log.name).read_text())

    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(words, stdout=log, stderr=log) as process:
        try:
            yield ready
        finally:
            process.terminate()


async def _ask(url, clients, prompts, tokens):
    fields = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    fields |= {"stream": True, "stream_options": {"include_usage": True}}
    unsent, waits = iter(prompts), []

    async def client(http):
        for prompt in unsent:
            sent = time.monotonic()
            async with http.post(f"{url}/v1/completions", json=fields | {"prompt": prompt}) as response:
                text = await response.content.readline()
                waits.append(time.monotonic() - sent)
                text += await response.content.read()
            assert response.ok, text
            *_, last, _ = text.strip().split(b"\n\n")
            assert json.loads(last.removeprefix(b"data:"))["usage"]["completion_tokens"] == tokens, last

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        await asyncio.gather(*(client(http) for _ in range(clients)))
    return waits


def ask(*share):
    """One process's share of a load."""
    began, spent = time.monotonic(), time.process_time()
    waits = asyncio.run(_ask(*share))
    return began, time.monotonic(), time.process_time() - spent, waits


def load(pool, processes, url, clients, prompts, tokens):
    """Tokens a second, the median milliseconds to the first, and the busiest process's use of a core."""
    shares = [(len(range(n, clients, processes)), prompts[n::processes]) for n in range(processes)]
    jobs = [pool.submit(ask, url, *share, tokens) for share in shares]
    began, ended, spent, waits = zip(*(job.result() for job in jobs), strict=True)
    seconds, first = max(ended) - min(began), statistics.median(wait for own in waits for wait in own)
    return len(prompts) * tokens / seconds, 1000 * first, max(spent) / seconds


def compare(pool, urls, words, cases, args):
    """Prints medians over the rounds, with the range of the rounds' own ratios. The first URL is vLLM's."""

    def turns(clients, requests, tokens, order):
        prompts = ["".join(random.choices(words, k=args.prompt_tokens)) for _ in range(requests)]
        return [load(pool, args.processes, url, clients, prompts, tokens) for url in urls[::order]][::order]

    turns(most := max(clients for clients, _ in cases), most, SHORT_TOKENS, 1)  # warms them up
    rows = []
    for clients, tokens in cases:
        requests = max(clients, SHORT_REQUESTS if tokens == SHORT_TOKENS else 2 * min(args.clients))
        rounds = [turns(clients, requests, tokens, (-1) ** n) for n in range(args.rounds)]
        bare, ours = ([*map(statistics.median, zip(*own, strict=True))] for own in zip(*rounds, strict=True))
        ratios = sorted(second[0] / first[0] for first, second in rounds)
        rates = round(bare[0]), round(ours[0]), ours[0] / bare[0], f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        waits = round(bare[1]), round(ours[1]), ours[1] / bare[1]
        rows.append([clients, tokens, *rates, *waits, max(bare[2], ours[2])])
        print(*rows[-1], file=sys.stderr, flush=True)
    heads = ["Clients", "Reply", "vLLM, tokens/s", "Ours", "Ratio", "Range", "vLLM, first token, ms", "Ours"]
    print(table([*heads, "Ratio", "Clients' core"], rows), flush=True)


def main():
    from vllm_speed import FORMS, tune  # here, so that the clients' processes import no torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a folder or hub name, packed or not")
    parser.add_argument("--form", choices=FORMS, default="packed-fp8-dynamic")
    parser.add_argument("--rival", choices=FORMS, default="dense-fp8")
    parser.add_argument("--blocks", type=int, help="fewer than Llama-3-8B has")
    parser.add_argument("--clients", type=int, nargs="+", default=[200, 1000])
    parser.add_argument("--running", type=int, default=256, help="sequences that an engine decodes at once")
    parser.add_argument("--prompt-tokens", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=128, help=f"of a reply; others have {SHORT_TOKENS}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--processes", type=int, default=4)
    args, spawn = parser.parse_args(), multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pool = stack.enter_context(ProcessPoolExecutor(args.processes, spawn))
        form = None if args.model else args.form
        model = args.model or save_shapes(folder, form, args.blocks)
        words, (ours, bare) = single_tokens(model), commands(model, form, args)
        if form:
            with ProcessPoolExecutor(1, spawn) as tuner:  # so that both servers run the same kernels
                tuner.submit(tune, [form]).result()
            _, rival = commands(save_shapes(folder, args.rival, args.blocks), args.rival, args)
            rival = stack.enter_context(server(rival))
        ours, bare = (stack.enter_context(server(command)) for command in (ours, bare))
        cases = [(clients, tokens) for clients in args.clients for tokens in (args.tokens, SHORT_TOKENS)]
        urls = [bare(), ours()]
        if form:
            print(f"Ours on {form}, and vLLM on {args.rival}:", flush=True)
            compare(pool, [rival(), ours()], words, cases[:1], args)
        print(f"Both on {form or model}:", flush=True)
        compare(pool, urls, words, cases, args)


if __name__ == "__main__":
    main()
