"""Two NCCL ranks through Ray. Where there is only one GPU, they share it."""

import json
import math
import os
import re

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from maskllm import run as run_here
from support.models import tiny_model, tiny_tokenizer
from support.ray import ROOT, loopback_cluster, started_by
from support.runs import STEPS, TINY, losses, maskllm

pytestmark = pytest.mark.gpu

CAP = 12 << 30  # bytes of a GPU, for each process
BLOCKS = 31  # of Llama-3-8B's size, to be over the cap
# NCCL refuses two ranks on one GPU of a host, so each process claims to be a host of its own.
HOOK = f"""
import os, wrapt
os.environ["NCCL_HOSTID"] = str(os.getpid())

@wrapt.when_imported("torch")
def cap(torch):
    def apply():
        for gpu in range(torch.cuda.device_count()):
            total = torch.cuda.get_device_properties(gpu).total_memory
            torch.cuda.set_per_process_memory_fraction({CAP} / total, gpu)
    torch.cuda._lazy_call(apply)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    pytest.importorskip("ray")
    hook = tmp_path_factory.mktemp("hook")
    (hook / "sitecustomize.py").write_text(HOOK)
    env = {"PYTHONPATH": f"{hook}:{ROOT}:{os.environ.get('PYTHONPATH', '')}", "NCCL_IB_DISABLE": "1"}
    if torch.cuda.device_count() < 2:
        env["CUDA_VISIBLE_DEVICES"] = "0,0"  # Ray gives one of these to each worker
    with loopback_cluster(worker_cpus=(), jobs=False) as cluster, pytest.MonkeyPatch.context() as patch:
        for name, value in env.items():
            patch.setitem(cluster.env, name, value)
        cluster.add_node(cpus=8, gpus=2)
        patch.undo()
        yield cluster


@pytest.fixture(scope="module")
def too_large(text_file, tmp_path_factory):
    """The flags of a run on a model whose weights alone are over the cap."""
    folder, files = tmp_path_factory.mktemp("dense"), {}
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
    model = tiny_model(dtype=torch.bfloat16, num_hidden_layers=1, num_key_value_heads=8, **sizes)
    for block in range(BLOCKS):  # all alike, so that only one is in memory
        renamed = {name.replace(".0.", f".{block}."): value for name, value in model.state_dict().items()}
        new = {name: value for name, value in renamed.items() if name not in files}
        save_file(new, folder / f"{block}.safetensors", {"format": "pt"})
        files |= dict.fromkeys(new, f"{block}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    model.config.num_hidden_layers = BLOCKS
    model.config.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    assert sum(file.stat().st_size for file in folder.glob("*.safetensors")) > CAP
    # Learning a weight takes over twice its size, so two ranks have room for only some of these layers.
    flags = ["--model", folder, "--data", text_file, "--prune-only", "v_proj", "--seq-len", 64, "--steps", 4]
    return [*flags, "--calibration-samples", 8, "--eval-windows", 4, "--device", "cuda", "--json"]


@pytest.mark.parametrize("split", [1, 2])
def test_a_run_that_loses_a_rank_resumes_and_agrees_with_one_process(
    cluster, trained_llama, text_file, tmp_path, split
):
    flags = ["--model", trained_llama, "--data", text_file, *TINY, "--device", "cuda", "--dtype", "float32"]
    flags += ["--workers", 2, "--tensor-parallel", split, "--checkpoint-every", 2, "--no-compile", "--json"]
    two, one = tmp_path / "two", tmp_path / "one"
    with maskllm("run", *flags, "--out", two, env=cluster.env) as run:
        run.until(lambda: len(list(two.glob("checkpoints/*/rank-*"))) > 2, "a whole checkpoint")
        started_by(cluster.nodes[-1].pid, "ray::RayTrainWorker")[-1].kill()
        run_here(config=two / "config.yaml", out=one, workers=1, tensor_parallel=1)
        scores = json.loads(run.wait().stdout)["perplexity"]
        assert f"data parallel {2 // split} x tensor parallel {split}" in run.stderr
        assert re.search(r"died\. Restarting.*Resuming at step [1-9]", run.stderr, re.DOTALL), run.stderr
    assert scores["learned"] < scores["prior"]
    found, expected = (dict(losses((out / "metrics.jsonl").read_bytes())) for out in (two, one))
    assert list(found) == list(range(1, STEPS + 1))
    assert found == pytest.approx(expected, abs=3e-3)  # other samples would move a step by about 1e-2


def test_the_doctor_times_an_all_reduce_over_nccl(cluster):
    with maskllm("doctor", "--address", cluster.address, "--json", env=cluster.env) as doctor:
        doctor.process.wait(600)  # it also fails for a package's version, which is not the point here
        assert json.loads(doctor.stdout)["all_reduce_bytes_per_second"].get("nccl", 0) > 0, doctor.stdout


def test_a_model_that_no_process_can_hold_is_learned_scored_and_exported(cluster, too_large, tmp_path):
    flags = [*too_large, "--workers", 2, "--tensor-parallel", 2, "--out", tmp_path]
    with maskllm("run", *flags, env=cluster.env) as run:
        scores = json.loads(run.wait().stdout)["perplexity"]
        assert "tensor parallel 2" in run.stderr and "larger than one GPU" in run.stderr + run.stdout
    assert all(map(math.isfinite, scores.values())) and scores["learned"] != scores["dense"]

    checked = 0
    for file in (tmp_path / "model").glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            for name in filter(lambda name: "v_proj" in name, tensors.keys()):
                checked += bool((tensors.get_tensor(name).view(-1, 4).count_nonzero(1) <= 2).all())
    assert checked == BLOCKS


def test_one_worker_is_refused_a_model_that_it_cannot_hold(cluster, too_large, tmp_path):
    with maskllm("run", *too_large, "--out", tmp_path, env=cluster.env) as run:
        assert "This run needs at least" in run.wait(expected=2).stderr
