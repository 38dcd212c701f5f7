"""A real `maskllm serve` on a free loopback port, and the tiny exports that it serves."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from maskllm.config.serve import DeploymentOptions
from maskllm.exports.write import export_model
from ray_jobs.cluster.connection import LOOPBACK_ENVIRONMENT
from serve.engines.base import Sampling
from support.models import tiny_model, tiny_tokenizer
from support.ray import ROOT, free_port, kill_tree, wait_until
from support.sparse import random_mask

KEY = "a-key-that-no-log-may-hold"
NAME = "tiny"
POSITIONS = 4096
END_OF_TURN = 0  # a second EOS, which only the generation config names
DEFAULTS = {"temperature": 0.7, "max_new_tokens": 40}
SMALL_CACHE = '{"kv_cache_memory_bytes": "64M"}'  # as only vLLM's own parser reads it
LOOPBACK = {name: value for name, value in LOOPBACK_ENVIRONMENT.items() if not name.startswith("RAY")}
# For stock vLLM: no pinned cores, no compiler, and one process fewer.
VLLM_ENVIRONMENT = LOOPBACK | {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
TEMPLATE = (
    "{% if messages[0].role == 'assistant' %}{{ raise_exception('The user speaks first.') }}{% endif %}"
    "<s>{% for tool in tools or [] %}Tool: {{ tool.function.name }}\n{% endfor %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
    "{% if enable_thinking is false %} <think></think>{% endif %}"
)


def save_export(folder, format, seed=0):
    """A 2:4 chat model with one fused set partly dense, and one other layer dense."""
    # Wide weights, so that the model's choices are far from ties and from a uniform guess.
    model = tiny_model(seed=seed, max_position_embeddings=POSITIONS, hidden_size=128, initializer_range=0.15)
    model.generation_config.update(do_sample=True, eos_token_id=[2, END_OF_TURN], **DEFAULTS)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    mask = random_mask(model, ["layers.0.self_attn.k_proj", "layers.1.mlp.down_proj"])
    export_model(model, tokenizer, mask, folder, format)
    return folder


def loaded(folder, weights=None, **options):
    """The model as a replica holds it, in this process and on the transformers engine."""
    from serve.model import ServedModel
    from serve.weights import weights_name

    options = DeploymentOptions(model=str(folder), engine="transformers", device="cpu", **options)
    return ServedModel(options, weights or weights_name(options))


def prompt_logprobs(model, ids=(5, 6, 7)):
    """This closes the model's engine."""

    async def read():
        steps = model.engine.generate(list(ids), Sampling(max_tokens=0, logprobs=0, score_prompt=True))
        return [token.logprob async for step in steps for token in step.prompt]

    with closing(model.engine):
        return asyncio.run(read())


@contextmanager
def keyless_app(folder, **options):
    """The app with no key and no Ray, in this process."""
    from serve.app import create_app
    from serve.metrics import Metrics

    with closing((model := loaded(folder, served_name=NAME, **options)).engine):
        yield create_app(model, Metrics(model.engine), None, "", {})


class Server:
    def __init__(self, process, port, log):
        self.process, self.url, self._log = process, f"http://127.0.0.1:{port}", log
        self.http = httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=300)

    def log(self):
        return self._log.read_text()

    def healthy(self):
        assert self.process.poll() is None, self.log()
        with suppress(httpx.TransportError):
            status = self.http.get("/health", timeout=5).status_code
            assert status != 500, "waiting will not mend that"
            return status == 200

    def post(self, path, **body):
        response = self.http.request("PUT" if path == "/api" else "POST", path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, path, **body):
        response = self.http.post(path, json=body | {"stream": True})
        assert response.headers["content-type"] == "text/event-stream", response.text
        *events, done = (line.removeprefix("data: ") for line in response.text.strip().split("\n\n"))
        assert done == "[DONE]"
        return [json.loads(event) for event in events]

    def samples(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [
            sample for family in families for sample in family.samples if sample.name == f"maskllm_{name}"
        ]

    def metric(self, name, **labels):
        return sum(sample.value for sample in self.samples(name) if labels.items() <= sample.labels.items())

    def processes(self, title=""):
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                if title in " ".join(child.cmdline()):
                    found.append(child)
        return found


def wait_slowly(condition, what):
    """For a condition that costs the server a request: asked too often, it delays what it waits for."""
    return wait_until(lambda: condition() or time.sleep(0.5), what, seconds=900)


def ended(processes):
    def gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(gone, processes))


@contextmanager
def launch(command, port, env=None, cwd=ROOT):
    """Run a server's command until it is healthy. Nothing that it started outlives the block."""
    env = {**os.environ, **LOOPBACK, "OMP_NUM_THREADS": "1", "MASKLLM_API_KEY": KEY, **(env or {})}
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(list(map(str, command)), cwd=cwd, env=env, stdout=log, stderr=log)
        server = Server(process, port, Path(log.name))
        try:
            wait_slowly(server.healthy, "the server")
            yield server
        finally:
            server.http.close()
            started = server.processes() if process.poll() is None else []
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(90)
            if process.poll() is None:
                kill_tree(process.pid)
            for child in started:
                with suppress(psutil.Error):
                    child.kill()
            process.wait()


def serving(model, *flags, env=None, cwd=ROOT):
    port = free_port()
    command = [Path(sys.executable).parent / "maskllm", "serve", "--model", model, "--served-name", NAME]
    return launch([*command, "--port", port, *flags], port, env, cwd)


def with_shadows(folder, *names):
    """Give the folder files with the names of our packages, which leave a mark if they are ever run."""
    for name in names:
        (folder / f"{name}.py").write_text(f"open({str(folder / 'ran')!r}, 'a').write(__name__)\n")
    return folder


def stock_vllm(model, *flags):
    port = free_port()
    command = [Path(sys.executable).parent / "vllm", "serve", model, "--host", "127.0.0.1", "--port", port]
    command += ["--dtype", "float32", "--enforce-eager", "--kv-cache-memory-bytes", 1 << 26]
    return launch([*command, *flags], port, VLLM_ENVIRONMENT)
