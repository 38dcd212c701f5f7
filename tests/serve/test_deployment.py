"""Starting the server: refusals, a running cluster, autoscaling, and stock vLLM on a packed export."""

import importlib.util
import io
import json
import socket
import subprocess
import sys
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path

import psutil
import pytest
import torch

from maskllm.errors import UserError
from support.cli import run_cli
from support.ray import ROOT, free_port, loopback_cluster, wait_until
from support.s3 import s3_server
from support.serving import ended, launch, serving


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "./missing"], "does not exist"),
        (["--max-context", 257], "256 positions"),
        (["--replicas", 3, "--max-replicas", 2], "below --replicas"),
        (["--engine", "transformers", "--tensor-parallel", 2], "needs the vLLM engine"),
        (["--vllm-args", "[1]"], "JSON object"),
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


def test_on_a_cluster_from_an_object_store_with_autoscaling(packed):
    flags = ["--engine", "transformers", "--max-running", 2]
    with s3_server() as store, loopback_cluster(jobs=False, env=store) as cluster:
        upload = (
            "import pathlib, sys; from maskllm.storage import Location\n"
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

        # Refused before anything listens. The key is missing, and so comes the warning.
        wide = refusal("--model", packed, "--replicas", 3, "--host", "0.0.0.0")
        assert "with no API key" in wide
        assert "room for 2" in wide
        with serving("s3://my-bucket/model", *flags, "--max-replicas", 2, env=cluster.env) as server:
            assert "already runs an application" in refusal("--model", packed)
            with ExitStack() as clients:
                body = json.dumps({"prompt": "A", "max_tokens": 4000, "n": 128, "ignore_eos": True})
                for _ in range(4):
                    client = clients.enter_context(
                        closing(HTTPConnection(server.url.removeprefix("http://")))
                    )
                    client.request("POST", "/v1/completions", body, dict(server.http.headers))
                wait_until(lambda: len(server.samples("requests_running")) == 2, "a second replica", 900)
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


def test_stock_vllm_serves_a_packed_export_with_tensor_parallelism(packed, stock, tokenizer):
    if not importlib.util.find_spec("vllm"):
        pytest.skip("vLLM is not installed")
    from vllm.platforms import current_platform

    size, port = 2 if current_platform.is_cpu() else min(2, torch.cuda.device_count()), free_port()
    command = [Path(sys.executable).parent / "vllm", "serve", packed, "--host", "127.0.0.1", "--port", port]
    command += [
        "--tensor-parallel-size",
        size,
        "--dtype",
        "float32",
        "--enforce-eager",
        "--max-model-len",
        256,
    ]
    command += ["--kv-cache-memory-bytes", 1 << 25]
    ids = tokenizer.encode("The assert statement is a convenient way")
    expected = stock.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0]
    with launch(command, port, {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}) as server:
        body = {"prompt": ids, "max_tokens": 12, "temperature": 0, "echo": True, "logprobs": 0}
        (choice,) = server.post("/v1/completions", **body, return_token_ids=True)["choices"]
        assert "maskllm packed layers run on" in server.log()
    assert ids + choice["token_ids"] == expected.tolist()
    logprobs = stock(expected[None]).logits[0].log_softmax(-1)[range(len(expected) - 1), expected[1:]]
    assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(logprobs.tolist(), abs=1e-3)
