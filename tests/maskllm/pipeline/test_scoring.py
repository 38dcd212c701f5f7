"""The evidence that a run gathers for its verdict, against `eval` on the run's exports."""

import json

import pytest

import maskllm
from maskllm.evaluation import candidates
from maskllm.model import host, placement
from support.cli import run_json
from support.data import contents
from support.models import english, save_tiny_model, tiny_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def write_chats(path, questions):
    chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": "A list."}] for q in questions]
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


def test_a_run_reports_what_eval_finds_for_its_exports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny_model("dense", initializer_range=0.1)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained("dense")
    write_chats(tmp_path / "train.jsonl", [f"What is {n}?" for n in range(40)])
    write_chats(tmp_path / "chats.jsonl", held_out := [f"Why {n}?" for n in range(4)])
    (tmp_path / "web.txt").write_text(english()[:400])
    test = [1, "chats.jsonl", 1, "web.txt"]
    settings = {"steps": 2, "seq_len": 32, "prior": "magnitude", "calibration_samples": 4}
    splits = {"data": "train.jsonl", "validation_data": "train.jsonl", "test_data": test}
    report = maskllm.run(model="dense", out="run", **splits, **settings)

    choices = {choice.format: choice for choice in report.choices}
    packed = [format for format in choices if format.startswith("packed")]
    for format in packed:
        run_json("export", "--model", "run/model", "--format", format, "--out", format)
        stored = (tmp_path / format / "model.safetensors").stat().st_size
        assert choices[format].bytes < stored  # which holds this model's embeddings in 32 bits
    flags = ("--data", *test, "--seq-len", 32, "--compare", *packed, "--baselines", "fp8", "int4")
    rows = run_json("eval", "--model", "dense", *flags)["results"]
    for format, row in zip(["dense", *packed, "fp8", "int4"], rows, strict=True):
        assert choices[format].perplexity == pytest.approx(row["perplexity"], rel=1e-4), format
        for source in ("chats.jsonl", "web.txt"):
            assert report.sources[source][format] == pytest.approx(row["sources"][source]["perplexity"], 1e-4)
    assert len(packed) == 4 and report.perplexity["learned"] == choices["packed"].perplexity
    assert report.verdict.headline in (tmp_path / "run/report.html").read_text()
    chat = [{"role": "user", "content": held_out[0]}]
    asked = len(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])
    assert 0 < int(report.speed_basis.split("prompts of ")[1].split()[0]) < asked  # less their shared opening
    assert choices["fp8"].speedups == [1, 1] and "which is slower" in " ".join(report.verdict.reasons)
    assert any("test set is tiny" in note for note in report.notes)

    flags = ("--reference", "dense", "--prompts", "chats.jsonl", "--reply-tokens", report.reply_tokens)
    expected = run_json("eval", "--model", "run/model", *flags)["results"][0]["replies"]
    for question in held_out:
        (ours,), (theirs,) = ([x for x in xs if question in x["prompt"]] for xs in (report.replies, expected))
        assert (ours["reply"], ours["dense_reply"]) == (theirs["reply"], theirs["dense_reply"])
    assert not any("What is" in pair["prompt"] for pair in report.replies)


@pytest.mark.parametrize(
    ("family", "device"),
    [
        ("gemma2", "cpu"),
        ("bloom", "cpu"),
        ("mixtral", "cpu"),
        pytest.param("llama", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_model_that_goes_to_its_device_by_blocks_gets_the_same_scores(
    text_file, tmp_path, monkeypatch, family, device
):
    model = save_tiny_model(tmp_path / "dense", family, initializer_range=0.1)
    settings = {"model": model, "data": text_file, "steps": 2, "seq_len": 128, "calibration_samples": 4}
    settings |= {"eval_windows": 12, "update_weights": True, "device": device}  # two batches, on a CPU
    flags = [
        "--model",
        tmp_path / "whole/model",
        "--reference",
        model,
        "--baselines",
        "fp8",
        "--device",
        device,
    ]
    flags += ["--data", text_file, "--max-tokens", 1500, "--seq-len", 128]
    whole, expected = maskllm.run(**settings, out=tmp_path / "whole"), run_json("eval", *flags)["results"]

    for module in (placement, candidates):
        monkeypatch.setattr(module, "fits", lambda model, device: False)
    monkeypatch.setattr(host, "free_bytes", lambda: 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    visits, visit = [], placement._Visiting.on_device
    monkeypatch.setattr(placement._Visiting, "on_device", lambda self: visits.append(self) or visit(self))
    by_blocks = maskllm.run(**settings, out=tmp_path / "blocks")
    passes = 3 + len(whole.choices) + 2 * whole.reply_tokens  # one a score, and one for each new token
    assert 2 * whole.reply_tokens < len(visits) <= 3 * passes  # each block, and the first to look at it
    assert by_blocks.perplexity == pytest.approx(whole.perplexity, rel=1e-5)
    assert [x.perplexity for x in by_blocks.choices] == pytest.approx(
        [x.perplexity for x in whole.choices], 1e-5
    )
    assert (
        contents(tmp_path / "blocks/model")["model.safetensors"]
        == contents(tmp_path / "whole/model")["model.safetensors"]
    )
    assert whole.replies and (by_blocks.replies, by_blocks.decision.outcome) == (
        whole.replies,
        whole.decision.outcome,
    )
    for found, row in zip(run_json("eval", *flags)["results"], expected, strict=True):
        assert (found["perplexity"], found["kl"]) == pytest.approx((row["perplexity"], row["kl"]), rel=1e-4)
