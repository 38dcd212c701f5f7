"""Two NCCL ranks through Ray. Where there is only one GPU, they share it."""

import json
import os
import re

import pytest
import torch

from support.ray import ROOT, loopback_cluster, started_by
from support.runs import STEPS, TINY, losses, maskllm

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    pytest.importorskip("ray")
    # NCCL refuses two ranks on one GPU of a host, so each process claims to be a host of its own.
    hook = tmp_path_factory.mktemp("hook")
    (hook / "sitecustomize.py").write_text("import os\nos.environ['NCCL_HOSTID'] = str(os.getpid())\n")
    one_gpu = {"PYTHONPATH": f"{hook}:{ROOT}:{os.environ.get('PYTHONPATH', '')}", "NCCL_IB_DISABLE": "1"}
    one_gpu["CUDA_VISIBLE_DEVICES"] = "0,0"  # Ray gives one of these to each worker
    with loopback_cluster(worker_cpus=(), jobs=False) as cluster, pytest.MonkeyPatch.context() as patch:
        for name, value in one_gpu.items() if torch.cuda.device_count() < 2 else ():
            patch.setitem(cluster.env, name, value)
        cluster.add_node(cpus=4, gpus=2)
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
