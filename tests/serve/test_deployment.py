"""Starting the server: what is refused, and how."""

import io
import json
import os
import re
import socket
import subprocess
import sys
from importlib.util import find_spec

import pytest

from maskllm.errors import UserError
from support.cli import run_cli
from support.ray import ROOT, free_port
from support.serving import LOOPBACK, POSITIONS, with_shadows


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
    ("args", "cause"),
    [
        ({}, "`model`"),
        ({"model": "m", "max-contxt": "9"}, "Did you mean max_context"),
        ({"model": "m"}, "device=cuda"),
    ],
)
@pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecationWarning")  # Ray's own
def test_the_import_path_checks_its_arguments(args, cause, monkeypatch):
    from serve.deployment import build

    monkeypatch.setattr("ray.is_initialized", lambda: False)  # as under `serve run`
    with pytest.raises(UserError, match=cause):
        build(args)


@pytest.mark.parametrize(("url", "cause"), [("ftp://a", "not a server's address"), (None, "No reply")])
def test_chat_names_a_wrong_address(url, cause, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("A\n"))
    code, _, err = run_cli("chat", url or f"127.0.0.1:{free_port()}")
    assert code == 2
    assert cause in err


START_VLLM = """
import json, sys, torch
from maskllm.config.serve import DeploymentOptions
from maskllm.errors import UserError
from serve.engines.vllm_engine import VllmEngine
print("ERROR [x.py:1] ImportError: an earlier message that is not the cause", flush=True)
for options in map(json.loads, sys.argv[2:]):
    try:
        engine = VllmEngine(DeploymentOptions(model=sys.argv[1], served_name="m", **options), torch.float32)
        print("Outcome:", engine.context, engine.llm.vllm_config.structured_outputs_config.backend)
        engine.close()
    except UserError as error:
        print("Outcome:", error)
"""
SHOW_GRAPHS = """
import sys, torch
from maskllm.config.serve import DeploymentOptions
from serve.engines.vllm_engine import AsyncEngineArgs, _engine_args
for given in sys.argv[2:]:
    parsed = _engine_args(DeploymentOptions(model=sys.argv[1], vllm_args=given), torch.float32)
    sizes = AsyncEngineArgs.from_cli_args(parsed).compilation_config.cudagraph_capture_sizes
    print("Longest:", max(sizes or [0]))
"""


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")
def test_vllm_reads_its_arguments_fits_the_context_or_says_why_it_failed(plain, tmp_path):
    small = {"kv_cache_memory_bytes": "1M", "structured_outputs_config": {"backend": "xgrammar"}}
    starts = [
        ({"enforce_eagre": True}, None, "Did you mean enforce_eager"),
        ({"seed": "one"}, None, "--seed: invalid int"),
        ({"enforce_eager": "false"}, None, "does not take false"),
        (small, POSITIONS, "vLLM did not start. ValueError: .*cache"),
        (small, None, "^[1-3]?\\d{3} xgrammar$"),
    ]
    options = [json.dumps({"vllm_args": json.dumps(given), "max_context": size}) for given, size, _ in starts]
    with (tmp_path / "log").open("w") as log:  # a file, as in a Ray worker
        command = [sys.executable, "-c", START_VLLM, plain, *options]
        subprocess.run(command, env=os.environ | LOOPBACK, cwd=ROOT, stdout=log, stderr=log)
    outcomes = re.findall(r"^Outcome: (.+)", text := (tmp_path / "log").read_text(), re.MULTILINE)
    assert len(outcomes) == len(starts), text
    for outcome, (*_, expected) in zip(outcomes, starts, strict=True):
        assert re.search(expected, outcome)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")
def test_long_steps_get_cuda_graphs_unless_the_user_shapes_them(plain):
    given = [
        {"seed": 1},
        {"compilation_config": {"cudagraph_capture_sizes": [3]}},
        {"max_cudagraph_capture_size": 64},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
    ]
    command = [sys.executable, "-c", SHOW_GRAPHS, plain, *map(json.dumps, given)]
    done = subprocess.run(command, env=os.environ | LOOPBACK, cwd=ROOT, capture_output=True, text=True)
    assert re.findall(r"^Longest: (.+)", done.stdout, re.MULTILINE) == ["2048", "3", "0", "0"], done.stderr


@pytest.mark.parametrize(("uploaded", "cause"), [(False, "--allow-no-key"), (True, "serve.py would be")])
def test_as_a_module_the_command_runs_no_file_of_the_working_folder(tmp_path, uploaded, cause):
    folder = with_shadows(tmp_path, "serve", *["maskllm"] * (not uploaded))
    path = [str(folder)] * uploaded + [str(ROOT)]  # `ray job submit --working-dir` adds the first
    env = os.environ | {"PYTHONPATH": os.pathsep.join(path), "MASKLLM_API_KEY": ""}
    command = [sys.executable, "-m", "ray_jobs", "serve", "--model", "./missing", "--host", "0.0.0.0"]
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert (result.returncode, cause in result.stderr, (folder / "ran").exists()) == (2, True, False)
