"""The prefix and span objectives, through the commands."""

import itertools

import pytest
import torch
import transformers
from safetensors.torch import load_file

import maskllm
from maskllm.config.learn import LearnOptions
from maskllm.data import open_splits
from maskllm.learning import learn
from maskllm.learning.trainer import Trainer
from support.cli import run_cli, run_json
from support.data import options
from support.learning import magnitude_prior
from support.models import english, save_tiny_model, tiny_model, with_sentinels

SHORT = {"seq_len": 32, "steps": 6, "calibration_samples": 4, "eval_windows": 4, "device": "cpu"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), vocab_size=532, initializer_range=0.1)
    with_sentinels().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("objective", ["prefix", "span"])
def test_a_run_resumes_exactly_and_eval_repeats_its_score(model, text_file, tmp_path, objective):
    (held_out := tmp_path / "test.txt").write_text(english()[-250:])
    data = {"data": text_file, "validation_data": held_out, "test_data": held_out}
    settings = (
        SHORT | data | {"model": model, "objective": objective, "checkpoint_every": 2, "eval_windows": 9}
    )
    report = maskllm.run(**settings, out=tmp_path / "calm")
    step, count = Trainer.step, itertools.count(3, -1)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "step", lambda *arguments: 1 / next(count) and step(*arguments))
        maskllm.run(**settings, out=tmp_path / "stopped")
    maskllm.run(**settings, out=tmp_path / "stopped")
    calm, stopped = (load_file(max((tmp_path / x).glob("checkpoints/step-*/*"))) for x in ("calm", "stopped"))
    torch.testing.assert_close(stopped, calm, rtol=0, atol=0)
    with pytest.raises(maskllm.UserError, match=f"objective was {objective}, now causal"):
        maskllm.run(**settings | {"objective": "causal"}, out=tmp_path / "calm")

    flags = ["--data", held_out, "--seq-len", 32, "--objective", objective]
    scored = run_json("eval", "--model", tmp_path / "calm/model", *flags)
    assert scored["perplexity"] == pytest.approx(report.perplexity["learned"], rel=1e-5)
    assert scored["objective"] == objective and not report.replies


def test_pruning_calibrates_under_the_objective(model, text_file, tmp_path):
    for objective in ("causal", "prefix", "span"):
        flags = ["--data", text_file, "--seq-len", 32, "--calibration-samples", 4, "--objective", objective]
        run_json("prune", "--model", model, *flags, "--method", "wanda", "--out", tmp_path / objective)
    causal, prefix, span = (maskllm.load_mask(tmp_path / name) for name in ("causal", "prefix", "span"))
    # The first block reads the same tokens under `prefix`. What comes after its attention differs.
    first, second = (f"model.layers.0.self_attn.{name}_proj.weight" for name in "qo")
    assert causal[first].equal(prefix[first]) and not causal[second].equal(prefix[second])
    assert not causal[first].equal(span[first])


@pytest.mark.gpu
@pytest.mark.parametrize("objective", ["prefix", "span"])
def test_a_cuda_graph_sees_each_batchs_own_mask(text_file, objective, monkeypatch):
    model = tiny_model(vocab_size=532, initializer_range=0.1)
    splits = open_splits(options(text_file, objective=objective), with_sentinels(), 32)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))

    def losses(compile):
        settings = LearnOptions(steps=6, dtype="float32", loss="next-token", compile=compile)
        return [event.loss for event in learn(model, splits, magnitude_prior(model), settings).history[1:]]

    assert losses(compile=True) == pytest.approx(losses(compile=False), rel=1e-3) and len(replays) == 6


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["run", "--objective", "span", "--seq-len", 256, "--mean-span-length", 1], "sentinel tokens"),
        (["run", "--noise-density", 0.3], "need --objective span"),
        (["run", "--objective", "span", "--noise-density", 15], "share below 1"),
        (["eval", "--objective", "prefix", "--task", "lambada"], "Leave out --task"),
    ],
)
def test_what_cannot_work_is_refused_before_any_work(model, text_file, tmp_path, flags, cause):
    out = ["--out", tmp_path / "run"] * (flags[0] == "run")
    code, _, err = run_cli(*flags, "--model", model, "--data", text_file, *out)
    assert code == 2 and cause in err and not list(tmp_path.iterdir()), err


def test_an_encoder_decoder_model_is_refused_by_name(text_file, tmp_path):
    transformers.T5Config().save_pretrained(tmp_path / "t5")
    with pytest.raises(maskllm.UserError, match=r"encoder-decoder model \(t5\)"):
        maskllm.run(model=tmp_path / "t5", data=text_file, objective="span", out=tmp_path / "run")
