import json

import pytest
import torch
import torch.nn.functional as F

from maskllm.config.data import DataOptions
from maskllm.data import token_samples
from maskllm.evaluation.in_memory import perplexity
from maskllm.exports.write import export_model
from support.cli import run_cli, run_json
from support.data import write_store
from support.masks import make_mask, save_npz
from support.models import english, save_tiny_model, tiny_model, tiny_tokenizer

SHARP = {"initializer_range": 0.1}
TEXT = english()[:400]


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A dense model, two masks of it, and the first mask's exports."""
    folder = tmp_path_factory.mktemp("work")
    save_tiny_model(folder / "dense", **SHARP)
    (folder / "text.txt").write_text(TEXT)
    mask = make_mask(tiny_model(**SHARP))
    mask.save(folder / "a.safetensors")
    save_npz(make_mask(tiny_model(**SHARP), seed=1), folder / "b.npz")
    for format in ("hf", "packed"):
        export_model(tiny_model(**SHARP), tiny_tokenizer(), mask, folder / format, format)
    return folder


@pytest.fixture
def command(work, monkeypatch):
    monkeypatch.chdir(work)
    return ("eval", "--model", "dense", "--data", "text.txt")


def test_models_and_masks_stand_side_by_side(command):
    others = ("--compare", "a.safetensors", "b.npz", "hf", "packed", "dense")
    found = run_json(*command, *others)
    dense, a, b, hf, packed, again = (result["perplexity"] for result in found["results"])
    assert found["perplexity"] == dense == again
    assert a == hf == packed == run_json(*command, "--mask", "a.safetensors")["perplexity"]
    assert len({dense, a, b}) == 3
    text = run_cli(*command, *others)[1]
    assert f"{b:,.2f}" in next(line for line in text.splitlines() if "dense + b.npz" in line)


def test_kl_and_agreement_are_measured_from_the_reference(command, tokenizer):
    ids, dense, sparse = torch.tensor([tokenizer(TEXT).input_ids]), tiny_model(**SHARP), tiny_model(**SHARP)
    make_mask(sparse).apply(sparse)
    p, q = (model(ids).logits[0, :-1].log_softmax(-1) for model in (dense, sparse))
    found = run_json(*command, "--mask", "a.safetensors", "--reference", "dense", "--compare", "dense")
    assert found["kl"] == pytest.approx(F.kl_div(q, p, reduction="batchmean", log_target=True).item(), 1e-5)
    assert found["agreement"] == pytest.approx((p.argmax(-1) == q.argmax(-1)).float().mean().item())
    itself = found["results"][1]
    assert (itself["kl"], itself["agreement"]) == (0, 1)
    assert found["reference"]["perplexity"] == itself["perplexity"]


def test_a_threshold_sets_the_exit_code(command):
    command = (*command, "--mask", "a.safetensors", "--reference", "dense")
    found = run_json(*command)
    met = [f"kl={found['kl'] * 1.01}", f"agreement={found['agreement'] * 0.99}", "perplexity=1e6"]
    code, out, _ = run_cli(*command, "--threshold", *met)
    assert code == 0
    assert "Every threshold is met" in out
    for name, limit in (("kl", found["kl"] * 0.99), ("agreement", 0.999), ("loss", 1)):
        code, out, _ = run_cli(*command, "--threshold", f"{name}={limit}", "--json")
        (failure,) = json.loads(out)["failures"]
        assert code == 1
        assert failure.startswith(f"dense + a.safetensors: {name}")


def test_a_weak_rival_does_not_fail_the_gate(command):
    found = run_json(*command, "--reference", "dense", "--compare", "hf", "--threshold", "kl=0")
    assert found["results"][1]["kl"] > 0 and not found["failures"]


def test_perplexity_alone_never_passes(command):
    code, out, _ = run_cli(*command, "--reference", "dense", "--margin", 50)
    assert code == 1 and "not judged on a task" in out


def test_a_token_store_is_scored_in_the_windows_that_learning_sees(command, tokenizer, tmp_path):
    write_store(tmp_path, DataOptions(data=("text.txt",)), tokenizer)
    ids = [*tokenizer(TEXT.rstrip()).input_ids, tokenizer.eos_token_id]
    expected = perplexity(tiny_model(**SHARP), token_samples(ids, 64))
    found = run_json(*command[:-1], tmp_path, "--seq-len", 64)
    assert (found["perplexity"], found["tokens"]) == (expected.perplexity, len(ids) // 64 * 63)
    assert "--stride needs text" in run_cli(*command[:-1], tmp_path, "--stride", 8)[2]
    described = run_json("inspect", tmp_path)
    assert (described["kind"], described["documents"], described["tokens"]) == ("tokens", 1, len(ids))


def test_float16_overflow_is_an_error_not_a_figure(command, tmp_path):
    model = tiny_model(dtype=torch.bfloat16)
    model.model.layers[0].mlp.up_proj.weight.mul_(1e8)
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    assert run_cli(*command, "--model", tmp_path)[0] == 0
    code, _, err = run_cli(*command, "--model", tmp_path, "--dtype", "float16")
    assert code == 2
    assert "--dtype bfloat16" in err


def test_bad_input_is_refused_before_any_scoring(command, work, monkeypatch):
    (work / "empty.txt").write_text("\n")
    (work / "long.txt").write_text("word " * 300)
    (work / "one.txt").write_text("a")
    make_mask(tiny_model(seed=1)).save(work / "other.safetensors")
    make_mask(tiny_model(**SHARP)).bound_to(tiny_model(seed=1), weights_changed=True).save(work / "changed")
    save_tiny_model(work / "short", max_position_embeddings=64)
    save_tiny_model(work / "wide", vocab_size=520)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(save_tiny_model(work / "words"))
    cases = {
        "--data absent.txt": "does not exist",
        "--data empty.txt": "holds no text",
        "--data one.txt": "no token to score",
        "--data one.txt --task lambada": "no last word",
        "--data text.txt --task wikitext2": "one window needs 256",
        "--data text.txt --seq-len 512": "beyond the model's 256",
        "--data text.txt --seq-len 32 --stride 33": "does not fit",
        "--data text.txt --task lambada --stride 8": "Leave out --stride",
        "--data text.txt --compare hf absent": "does not exist",
        "--data text.txt --compare other.safetensors": "other weights",
        "--data text.txt --mask changed": "does not stand alone",
        "--data text.txt --compare short": "64 positions",
        "--data text.txt --reference words": "another vocabulary",
        "--data text.txt --reference wide": "another vocabulary",
        "--data text.txt --threshold kl=0.1": "Add --reference",
        "--data text.txt --threshold accuracy=0.1": "Only LAMBADA",
        "--data text.txt --threshold speed=2": "NAME=NUMBER",
        "--data text.txt --threshold loss=nan": "NAME=NUMBER",
        "--data text.txt --reference dense --threshold agreement=90": "from 0 to 1",
        "--data text.txt --threshold loop_rate=0.1": "Add --prompts",
        "--prompts text.txt --threshold perplexity=9": "Add --data",
        "--prompts text.txt --threshold exact_match=0.5": "holds an answer",
        "--prompts text.txt --reference dense --threshold length_ratio=0.5": "1 or more",
        "--prompts long.txt": "leaves no room for a reply",
        "--prompts absent.txt": "does not exist",
        "--data text.txt --model hf --baselines fp8": "Name the dense model",
        "--data text.txt --update-card": "one of maskllm's exports",
        "--prompts text.txt --margin 1": "Add --reference",
        "--data text.txt --answer x": "Add --prompts",
        "--prompts text.txt --answer (": "not a regular expression",
        "--prompts text.txt --scorer absent.py:f": "cannot load",
        "--data text.txt --reference http://127.0.0.1:1/v1": "gives only replies",
        "": "No data was given",
    }
    monkeypatch.setattr("maskllm.evaluation.passages.score", None)
    for flags, message in cases.items():
        code, out, err = run_cli("eval", "--model", "dense", *flags.split())
        assert (code, out) == (2, ""), flags
        assert message in err
