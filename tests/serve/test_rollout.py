"""A server on a running cluster, with no key: scaling, changing the model and going back."""

import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

import pytest

from maskllm.config.common import ModelOptions
from serve.weights import weights_name
from support.ray import ROOT, free_port, loopback_cluster, started_by, wait_until
from support.serving import NAME, ended, serving, wait_slowly

DEPLOY = """
import json, sys
from ray import serve
from serve.deployment import build
for model in sys.stdin:
    try:
        serve.run(build({**json.loads(sys.argv[1]), "model": model.strip()}), name="maskllm")
        print("Deployed", flush=True)
    except Exception as error:
        print("Failed", repr(str(error)), flush=True)
"""


@pytest.fixture(scope="module")
def store_cluster(s3):
    """Its nodes inherit the store's credentials."""
    with loopback_cluster(jobs=False, env={"MASKLLM_API_KEY": ""}) as cluster:
        yield cluster


def replicas_of(cluster):
    return [child for child in started_by(cluster.nodes[1].pid, "ray::ServeReplica") if not ended([child])]


@contextmanager
def steady_requests(server):
    """Two clients ask without a pause. Gives the weights that answered, and fails if a request was lost."""
    stop, names = threading.Event(), []

    def ask():
        while not stop.wait(0.1):
            names.append(server.post("/v1/completions", prompt="A", max_tokens=4)["system_fingerprint"])

    def answers_with(name):
        del names[:]
        wait_until(lambda: len(names) > 4 or any(client.done() for client in clients), "replies")
        return set(names[2:]) == {name}  # the first two may have been on their way

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(ask) for _ in range(2)]
        try:
            yield answers_with
        finally:
            stop.set()
            for client in clients:
                client.result()


def test_a_server_on_a_cluster_scales_changes_its_model_and_rolls_back(
    store_cluster, s3, packed, other, tmp_path
):
    cluster, settings = store_cluster, {"engine": "transformers", "device": "cpu", "served_name": NAME}
    for file in packed.iterdir():
        (s3 / "model" / file.name).write_bytes(file.read_bytes())
    first, second = (weights_name(ModelOptions(model=str(folder))) for folder in (packed, other))
    broken = shutil.copytree(packed, tmp_path / "broken")
    (broken / "config.json").write_text("{}")

    def refusal(*flags):
        command = [
            sys.executable,
            "-m",
            "ray_jobs",
            "serve",
            "--port",
            free_port(),
            "--model",
            packed,
            *flags,
        ]
        result = subprocess.run(
            [*map(str, command)], env=cluster.env, cwd=ROOT, capture_output=True, text=True
        )
        assert (result.returncode, "Traceback" in result.stderr) == (2, False), result.stderr
        return result.stderr

    assert "room for 2" in refusal("--replicas", 3)
    flags = ["--engine", "transformers", "--max-running", 2, "--max-replicas", 2]
    with serving(s3 / "model", *flags, env=cluster.env) as server:
        address = server.url.removeprefix("http://")
        assert "already runs an application" in refusal()
        assert server.http.get("/v1/models", headers={"Origin": "https://example.com"}).status_code == 403
        # Only a reverse proxy at 127.0.0.1 may say who asks. For any other, HAProxy tells the replica.
        for source, status in (("127.0.0.1", 403), ("127.0.0.2", 200)):
            with closing(HTTPConnection(address, source_address=(source, 0))) as client:
                client.request("GET", "/v1/models", headers={"X-Forwarded-For": "192.0.2.7"})
                assert client.getresponse().status == status
        with ExitStack() as clients:
            for _ in range(4):  # uploads that never finish: load for the autoscaler, but no work
                client = clients.enter_context(closing(HTTPConnection(address)))
                client.request("POST", "/v1/completions", "{", {"Content-Length": 9})
            wait_slowly(lambda: len(server.samples("requests_running")) == 2, "a second replica")
        scores = {server.post("/v1/perplexity", text="A text")["perplexity"] for _ in range(10)}
        assert len(scores) == 1
        assert server.metric("requests_total", status="200", route="/v1/perplexity") == 10

        # The folder gets other weights, and a replica dies. The one that remains answers alone.
        for file in other.iterdir():
            (s3 / "model" / file.name).write_bytes(file.read_bytes())
        victim, _ = replicas_of(cluster)
        victim.kill()
        wait_until(lambda: f"no longer holds the weights {first}" in server.log(), "the refusal")

        command = [sys.executable, "-c", DEPLOY, json.dumps(settings)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=cluster.env, cwd=ROOT, **pipes) as driver:

            def deploy(model):
                print(model, file=driver.stdin, flush=True)
                return next(line for line in driver.stdout if line.startswith(("Deployed", "Failed")))

            with steady_requests(server) as answers_with:
                assert answers_with(first)
                with closing(HTTPConnection(address)) as slow, ThreadPoolExecutor() as pool:
                    body = b'{"prompt": "A", "stream": true}'  # a request that outlasts the change
                    slow.request("POST", "/v1/completions", body[:1], {"Content-Length": len(body)})
                    deployed = pool.submit(deploy, other)
                    wait_until(lambda: answers_with(second), "the new model")
                    slow.send(body[1:])
                    *_, last, done = slow.getresponse().read().decode().strip().split("\n\n")
                    assert (first in last, done) == (True, "data: [DONE]")
                assert deployed.result() == "Deployed\n" and answers_with(second)
                assert "does not exist" in deploy(tmp_path / "missing") and answers_with(second)
                assert "Failed to update" in deploy(broken) and answers_with(second)
                assert deploy(packed) == "Deployed\n" and answers_with(first)
        server.process.terminate()
        assert server.process.wait(120) == 0
    wait_until(lambda: not replicas_of(cluster), "the replicas to end", 30)
    assert all(node.poll() is None for node in cluster.nodes)
