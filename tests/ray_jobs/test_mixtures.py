"""Mixtures of experts, learned by blocks, from text to export."""

import json
import re
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

import maskllm
from maskllm.masks import difference, load_mask
from support import block_workers, runs
from support.mixtures import KNOWN, MIXTURES, trained_mixture
from support.models import tiny_tokenizer
from support.ray import ROOT

pytestmark = pytest.mark.slow

SETTINGS = {"recipe": "blockwise", "seq_len": 32, "steps": 30, "calibration_samples": 8, "eval_windows": 8}
SETTINGS |= {"device": "cpu", "update_weights": True, "prior": "magnitude"}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """For each family, the folder of a run in one process."""
    root = tmp_path_factory.mktemp("mixtures")
    (root / "text.txt").write_text(KNOWN * 6)
    for family in MIXTURES:
        trained_mixture(family).save_pretrained(root / f"dense-{family}")
        tiny_tokenizer().save_pretrained(root / f"dense-{family}")
        with runs.one_thread():
            maskllm.run(model=root / f"dense-{family}", data=root / "text.txt", out=root / family, **SETTINGS)
    return {family: root / family for family in MIXTURES}


def check_export(out, family, steps=SETTINGS["steps"]):
    report = json.loads((out / "report.json").read_text())
    assert (
        report["best_step"] == 2 * steps and report["perplexity"]["learned"] < report["perplexity"]["prior"]
    )
    assert any("choices of experts differ" in note for note in report["notes"])
    assert "Choices of experts that differ" in (out / "report.html").read_text()
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [(line["block"], line["step"]) for line in lines if "error" in line] == [
        (0, steps),
        (1, 2 * steps),
    ]
    exported = AutoModelForCausalLM.from_pretrained(out / "model")
    stacks = [weight for weight in exported.parameters() if weight.ndim == 3]
    assert len(stacks) == 4 and all((x.view(-1, 4).count_nonzero(1) == 2).all() for x in stacks)
    routers = [(n, x) for n, x in trained_mixture(family).named_parameters() if x.shape == (4, 64)]
    assert len(routers) == 2 and all(torch.equal(exported.get_parameter(n), x) for n, x in routers)
    return report


@pytest.mark.parametrize("family", MIXTURES)
def test_one_worker(alone, family):
    check_export(alone[family], family)


def test_a_task_is_packed_and_its_finished_run_is_extended(alone, tmp_path):
    words = KNOWN.split()
    pairs = (
        {"prompt": " ".join(words[i : i + 3]), "completion": " ".join(words[i + 3 : i + 5])}
        for i in range(250)
    )
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    settings = {"data": tmp_path / "pairs.jsonl", "format": "packed-fp8", "seq_len": 64, "test_examples": 4}
    settings |= {"config": alone["mixtral"] / "config.yaml", "out": tmp_path / "run"}
    short, long = (maskllm.run(**settings, steps=steps) for steps in (5, 15))
    assert (short.best_step, long.best_step) == (10, 30) and (tmp_path / "run/packed/config.json").exists()
    assert long.history[1]["start_error"] == pytest.approx(short.history[1]["error"])


def test_two_workers_that_are_killed_go_on_at_their_block_and_agree_with_one(alone, tmp_path):
    jobs = [word for family in MIXTURES for word in (alone[family] / "config.yaml", tmp_path / family)]
    with runs.started([sys.executable, "-m", block_workers.__name__, *jobs], cwd=ROOT / "tests") as run:
        assert run.wait().stdout.splitlines() == ["killed", "learned blocks [1]"] * len(MIXTURES)
    for family, out in alone.items():
        ours, theirs = (check_export(folder, family)["history"][1:] for folder in (tmp_path / family, out))
        for name in ("loss", "start_error", "error"):
            assert [event[name] for event in ours] == pytest.approx(
                [event[name] for event in theirs], rel=0.02
            )
        moved = difference(load_mask(tmp_path / family), load_mask(out))
        assert max(moved.values()) < 0.02


def test_ray_train_restarts_a_killed_worker_at_its_block(alone, tmp_path):
    flags = ["--config", alone["qwen3_moe"] / "config.yaml", "--workers", 2, "--steps", 150]
    with runs.maskllm("run", *flags, "--out", tmp_path) as run:
        run.until(lambda: len(list(tmp_path.glob("checkpoints/block-0000/*/rank-*"))) == 2, "the first block")
        run.workers()[-1].kill()
        assert re.search(r"died\. Restarting.*Resuming at block 1", run.wait().stderr, re.DOTALL), run.stderr
    assert check_export(tmp_path, "qwen3_moe", steps=150)["workers"] == 2
