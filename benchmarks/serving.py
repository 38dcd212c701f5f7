"""Streamed tokens a second through `maskllm serve`, beside bare `vllm serve` with the same engine settings.

The servers take turns, so that a machine whose speed drifts slows both alike. Every request must be answered
in full, or refused with Retry-After. Exits with 1 if one is lost, or if 16 clients get under 90 % of bare
vLLM's speed.

python benchmarks/serving.py --model DIR [--clients 1 16 200] [--dtype float32]
"""

import argparse
import asyncio
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import aiohttp
import httpx
import torch

from maskllm.tables import table

TARGET_CLIENTS, TARGET_RATIO = 16, 0.9
RUNNING, QUEUE, CONTEXT, PROMPT = 64, 64, 512, 4  # 200 clients overflow this queue, on purpose
THREADS = max(1, len(os.sched_getaffinity(0)) - 1)
ENVIRONMENT = {
    "MASKLLM_API_KEY": "",
    "OMP_NUM_THREADS": str(THREADS),
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    **({} if torch.cuda.is_available() else {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}),
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


class Round(NamedTuple):
    speed: float
    first_token: float
    outcomes: Counter[str]


def commands(model: str, dtype: str) -> dict[str, list[object]]:
    ours: list[object] = [sys.executable, "-m", "ray_jobs", "serve", "--model", model, "--engine", "vllm"]
    ours += ["--max-context", CONTEXT, "--max-running", RUNNING, "--max-queue", QUEUE]
    bare: list[object] = [Path(sys.executable).parent / "vllm", "serve", model, "--generation-config", "vllm"]
    bare += ["--max-model-len", CONTEXT, "--max-num-seqs", RUNNING]
    bare += ["--disable-log-stats", "--disable-uvicorn-access-log"]
    if torch.cuda.is_available():  # the two share it
        ours += ["--vllm-args", '{"gpu_memory_utilization": 0.4}']
        bare += ["--gpu-memory-utilization", 0.4]
    else:  # as `maskllm serve` sets them
        bare += ["--enforce-eager", "--kv-cache-memory-bytes", 4 << 30]
    return {"vllm serve": [*bare, "--dtype", dtype], "maskllm serve": [*ours, "--dtype", dtype]}


@contextmanager
def server(command: list[object]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, words = f"http://127.0.0.1:{port}", [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]

    def ready() -> bool:
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health").is_success
        return False

    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(words, env=os.environ | ENVIRONMENT, stdout=log, stderr=log) as process,
    ):
        try:
            while not ready():
                if process.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(1)
            yield url
        finally:
            process.terminate()


async def request(http: aiohttp.ClientSession, prompt: list[int], tokens: int) -> tuple[str, float]:
    """The outcome, and the seconds to the first token."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    began, first, events = time.perf_counter(), 0.0, []
    with suppress(aiohttp.ClientError, TimeoutError, LookupError, TypeError, ValueError):
        async with http.post("/v1/completions", json=body) as response:
            if response.status in (429, 503) and "Retry-After" in response.headers:
                return "refused", 0.0
            async for line in response.content:
                first = first or time.perf_counter() - began
                events += [line[len("data: ") :].strip()] * line.startswith(b"data: ")
        if events[-1] == b"[DONE]" and json.loads(events[-2])["usage"]["completion_tokens"] == tokens:
            return "answered", first
    return "lost", 0.0


async def one_round(url: str, prompts: list[list[int]], tokens: int) -> Round:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(900)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as http:
        began = time.perf_counter()
        replies = await asyncio.gather(*(request(http, prompt, tokens) for prompt in prompts))
        seconds = time.perf_counter() - began
    waits = [wait for outcome, wait in replies if outcome == "answered"]
    return Round(
        len(waits) * tokens / seconds, statistics.median(waits or [0]), Counter(o for o, _ in replies)
    )


def measure(urls: list[str], clients: int, tokens: int, rounds: int) -> list[Round]:
    """Each server's median round, of rounds that take turns. All requests count in the outcomes."""
    rng, turns = random.Random(clients * tokens), []
    for _ in range(rounds):
        prompts = [[rng.randrange(10, 500) for _ in range(PROMPT)] for _ in range(clients)]
        turns.append([asyncio.run(one_round(url, prompts, tokens)) for url in urls])
        speeds = " and ".join(f"{result.speed:.1f}" for result in turns[-1])
        print(f"{clients} clients: {speeds} tokens/s", file=sys.stderr)
    return [
        sorted(own)[rounds // 2]._replace(outcomes=sum((result.outcomes for result in own), Counter()))
        for own in zip(*turns, strict=True)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", required=True, help="a folder or hub name, packed or not")
    parser.add_argument("--dtype", default="bfloat16" if torch.cuda.is_available() else "float32")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, TARGET_CLIENTS, 200])
    parser.add_argument("--tokens", type=int, default=32, help="a request; fewer beyond 16 clients")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    kinds, rows, failed = ("answered", "refused", "lost"), [], False
    with ExitStack() as stack:
        print("Starting both servers.", file=sys.stderr)
        servers = commands(arguments.model, arguments.dtype)
        urls = [stack.enter_context(server(command)) for command in servers.values()]
        measure(urls, TARGET_CLIENTS, tokens=2, rounds=1)  # warms them up
        for clients in arguments.clients:
            tokens = max(2, arguments.tokens * min(clients, TARGET_CLIENTS) // clients)
            bare, ours = measure(urls, clients, tokens, arguments.rounds)
            for name, (speed, first_token, outcomes) in zip(servers, (bare, ours), strict=True):
                rows.append([clients, name, speed, speed / bare.speed, first_token])
                rows[-1] += [outcomes[kind] for kind in kinds]
            slow = clients == TARGET_CLIENTS and ours.speed < TARGET_RATIO * bare.speed
            failed |= slow or ours.outcomes["lost"] > 0
    print(table(["clients", "server", "tokens/s", "of bare", "first token, s", *kinds], rows))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
