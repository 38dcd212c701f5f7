"""Starting the server: refusals, a running cluster and autoscaling."""

import importlib.util
import io
import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack
from http.client import HTTPConnection
from importlib.util import find_spec

import psutil
import pytest

from maskllm.errors import UserError
from ray_jobs.cluster.connection import LOOPBACK_ENVIRONMENT
from support.cli import run_cli
from support.ray import ROOT, free_port, loopback_cluster, wait_until
from support.s3 import s3_server
from support.serving import ended, serving, wait_slowly


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "./missing"], "does not exist"),
        (["--max-context", 257], "256 positions"),
        (["--replicas", 3, "--max-replicas", 2], "below --replicas"),
        (["--engine", "transformers", "--tensor-parallel", 2], "needs the vLLM engine"),
        (["--vllm-args", "[1]"], "JSON object"),
        (["--vllm-args", '{"max-model-len": 9}'], "Use --max-context"),
        (["--vllm-args", '{"pipeline_parallel_size": 2}'], "Use --tensor-parallel"),
        pytest.param(
            ["--engine", "vllm", "--tensor-parallel", 3],
            "Use one of 1, 2, 4",
            marks=pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM"),
        ),
    ],
)
def test_bad_flags_are_refused_before_ray_starts(tiny_llama, flags, cause):
    code, _, err = run_cli("serve", "--model", tiny_llama, "--port", free_port(), *flags)
    assert code == 2
    assert cause in err


def test_a_taken_port_is_refused(tiny_llama):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        code, _, err = run_cli("serve", "--model", tiny_llama, "--port", taken.getsockname()[1])
    assert code == 2
    assert "Cannot listen" in err


@pytest.mark.parametrize(
    ("args", "cause"), [({}, "`model`"), ({"model": "m", "max-contxt": "9"}, "Did you mean max_context")]
)
@pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecationWarning")  # Ray's own
def test_the_import_path_checks_its_arguments(args, cause):
    from serve.deployment import build

    with pytest.raises(UserError, match=cause):
        build(args)


@pytest.mark.parametrize(("url", "cause"), [("ftp://a", "not a server's address"), (None, "No reply")])
def test_chat_names_a_wrong_address(url, cause, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("A\n"))
    code, _, err = run_cli("chat", url or f"127.0.0.1:{free_port()}")
    assert code == 2
    assert cause in err


@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed")
def test_a_failure_in_vllms_own_process_is_reported_with_its_cause(plain, tmp_path):
    start = (
        "import sys, torch; from maskllm.config.serve import DeploymentOptions\n"
        "from serve.engines.vllm_engine import VllmEngine\n"
        "print('ERROR [x.py:1] ImportError: an earlier message that is not the cause', flush=True)\n"
        "given = dict(model=sys.argv[1], served_name='m', max_context=4096, vllm_args=sys.argv[2])\n"
        "VllmEngine(DeploymentOptions(**given), torch.float32)"
    )
    command = [sys.executable, "-c", start, plain, '{"kv_cache_memory_bytes": 65536}']
    with (tmp_path / "log").open("w") as log:  # a file, as in a Ray worker
        subprocess.run(command, env=os.environ | LOOPBACK_ENVIRONMENT, cwd=ROOT, stdout=log, stderr=log)
    (message,) = re.findall(r"UserError: (.+)", (tmp_path / "log").read_text())
    assert message.startswith("vLLM did not start. ValueError: ") and "cache" in message


def test_on_a_cluster_from_an_object_store_with_autoscaling(packed):
    flags = ["--engine", "transformers", "--max-running", 2]
    with s3_server() as store, loopback_cluster(jobs=False, env=store) as cluster:
        upload = (
            "import pathlib, sys; from maskllm.io.storage import Location\n"
            "for file in pathlib.Path(sys.argv[1]).iterdir():\n"
            "    (Location('s3://my-bucket/model') / file.name).write_bytes(file.read_bytes())"
        )
        subprocess.run([sys.executable, "-c", upload, packed], env=cluster.env, check=True)

        def refusal(*flags):
            command = [sys.executable, "-m", "ray_jobs", "serve", "--port", free_port(), *flags]
            result = subprocess.run(
                [*map(str, command)], env=cluster.env, cwd=ROOT, capture_output=True, text=True
            )
            assert result.returncode == 2, result.stderr
            assert "Traceback" not in result.stderr
            return result.stderr

        assert "room for 2" in refusal("--model", packed, "--replicas", 3)
        with serving("s3://my-bucket/model", *flags, "--max-replicas", 2, env=cluster.env) as server:
            assert "already runs an application" in refusal("--model", packed)
            with ExitStack() as clients:
                for _ in range(4):  # uploads that never finish: load for the autoscaler, but no work
                    client = HTTPConnection(server.url.removeprefix("http://"))
                    clients.callback(client.close)
                    client.request(
                        "POST", "/v1/completions", "{", {**server.http.headers, "Content-Length": 9}
                    )
                wait_slowly(lambda: len(server.samples("requests_running")) == 2, "a second replica")
            before = server.metric("requests_total", status="200", route="/v1/perplexity")
            scores = {server.post("/v1/perplexity", text="A text")["perplexity"] for _ in range(10)}
            assert len(scores) == 1
            assert server.metric("requests_total", status="200", route="/v1/perplexity") == before + 10
            replicas = [
                child
                for child in psutil.Process(cluster.nodes[1].pid).children(recursive=True)
                if child.name().startswith("ray::ServeRepl")
            ]
            assert len(replicas) == 2
            server.process.terminate()
            assert server.process.wait(120) == 0
        wait_until(lambda: ended(replicas), "the replicas to end", 30)
        assert all(node.poll() is None for node in cluster.nodes)
