"""Mixtures of experts, learned by blocks, from text to export."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import maskllm
from support import runs
from support.mixtures import KNOWN, MIXTURES, trained_mixture
from support.models import tiny_tokenizer

SETTINGS = {"recipe": "blockwise", "seq_len": 32, "steps": 30, "calibration_samples": 8, "eval_windows": 8}
SETTINGS |= {"device": "cpu", "update_weights": True}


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


def check_export(out, family):
    report = json.loads((out / "report.json").read_text())
    assert report["best_step"] == 60 and report["perplexity"]["learned"] < report["perplexity"]["prior"]
    assert any("choices of experts differ" in note for note in report["notes"])
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [(line["block"], line["step"]) for line in lines if "error" in line] == [(0, 30), (1, 60)]
    exported = AutoModelForCausalLM.from_pretrained(out / "model")
    stacks = [weight for weight in exported.parameters() if weight.ndim == 3]
    assert len(stacks) == 4 and all((x.view(-1, 4).count_nonzero(1) == 2).all() for x in stacks)
    routers = [(n, x) for n, x in trained_mixture(family).named_parameters() if x.shape == (4, 64)]
    assert len(routers) == 2 and all(torch.equal(exported.get_parameter(n), x) for n, x in routers)
    return report


@pytest.mark.slow
@pytest.mark.parametrize("family", MIXTURES)
def test_one_worker(alone, family):
    check_export(alone[family], family)
