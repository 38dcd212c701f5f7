"""Two NCCL ranks through Ray. Where there is only one GPU, they share it."""

import copy
import json
import math
import os
import re

import pytest
import torch
from safetensors import safe_open

from support.models import tiny_model, tiny_tokenizer
from support.ray import ROOT, loopback_cluster, started_by
from support.runs import STEPS, TINY, losses, maskllm

pytestmark = pytest.mark.gpu

CAP = 12 << 30  # bytes of a GPU, for each process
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


def test_both_layouts_resume_after_a_rank_is_killed_and_agree(cluster, tiny_llama, text_file, tmp_path):
    flags = ["--model", tiny_llama, "--data", text_file, *TINY, "--device", "cuda", "--dtype", "float32"]
    flags += ["--workers", 2, "--checkpoint-every", 2, "--no-compile", "--json"]
    curves = []
    for split in (1, 2):
        out = tmp_path / str(split)
        with maskllm("run", *flags, "--tensor-parallel", split, "--out", out, env=cluster.env) as run:
            run.until(lambda out=out: len(list(out.glob("checkpoints/*/rank-*"))) > 2, "a whole checkpoint")
            started_by(cluster.nodes[-1].pid, "ray::RayTrainWorker")[-1].kill()
            scores = json.loads(run.wait().stdout)["perplexity"]
            assert f"data parallel {2 // split} x tensor parallel {split}" in run.stderr
            assert re.search(r"died\. Restarting.*Resuming at step [1-9]", run.stderr, re.DOTALL), run.stderr
        assert scores["learned"] < scores["prior"]
        curves.append(dict(losses((out / "metrics.jsonl").read_bytes())))
    assert list(curves[0]) == list(range(1, STEPS + 1))
    assert curves[0] == pytest.approx(curves[1], abs=3e-3)  # other samples would move a step by about 1e-2


def test_the_doctor_times_an_all_reduce_over_nccl(cluster):
    with maskllm("doctor", "--address", cluster.address, env=cluster.env) as doctor:
        assert re.search(r"nccl.*\d", doctor.wait().stdout, re.IGNORECASE), doctor.stdout


def test_a_model_that_no_process_can_hold_is_learned_scored_and_exported(cluster, text_file, tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
    model = tiny_model(dtype=torch.bfloat16, num_hidden_layers=1, num_key_value_heads=8, **sizes)
    model.config.num_hidden_layers = 31
    model.model.layers.extend(copy.deepcopy(model.model.layers[0]) for _ in range(30))
    assert model.get_memory_footprint() > CAP
    model.save_pretrained(tmp_path / "dense")
    tiny_tokenizer().save_pretrained(tmp_path / "dense")
    del model

    # Learning a weight takes over twice its size, so two ranks have room for only some of these layers.
    flags = ["--model", tmp_path / "dense", "--data", text_file, "--prune-only", "v_proj", "--seq-len", 64]
    flags += ["--steps", 4, "--calibration-samples", 8, "--eval-windows", 4, "--device", "cuda", "--json"]
    with maskllm("run", *flags, "--out", tmp_path / "one", env=cluster.env) as run:
        assert "This run needs at least" in run.wait(expected=2).stderr
    flags += ["--workers", 2, "--tensor-parallel", 2, "--out", tmp_path / "two"]
    with maskllm("run", *flags, env=cluster.env) as run:
        scores = json.loads(run.wait().stdout)["perplexity"]
        assert "tensor parallel 2" in run.stderr and "larger than one GPU" in run.stderr + run.stdout
    assert all(map(math.isfinite, scores.values())) and scores["learned"] != scores["dense"]

    checked = 0
    for file in (tmp_path / "two/model").glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            for name in filter(lambda name: "v_proj" in name, tensors.keys()):
                checked += bool((tensors.get_tensor(name).view(-1, 4).count_nonzero(1) <= 2).all())
    assert checked == 31
