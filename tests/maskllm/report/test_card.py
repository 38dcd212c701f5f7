from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from maskllm.config.common import ModelOptions
from maskllm.config.export import FormatOptions
from maskllm.exports.write import export_model
from maskllm.masks import Mask
from maskllm.model.loading import load_model
from maskllm.model.patterns import Pattern
from maskllm.report.card import model_card
from maskllm.report.decision import TAUGHT
from maskllm.report.page import save_report
from maskllm.report.run import RunReport
from support.cli import run_json
from support.masks import make_mask
from support.models import save_tiny_model, tiny_model

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture
def report():
    return RunReport.load(FIXTURES / "report-v1")


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_card_carries_the_licence_the_data_and_the_figures(report, tmp_path, start, newline):
    (tmp_path / "README.md").write_text(
        f"{start}---\nlicense: llama2\n---\n# Base\n", "utf-8", newline=newline
    )
    report = replace(report, model=str(tmp_path))
    card = ModelCard(model_card(Mask(Pattern(2, 4), "learned", "run/model"), FormatOptions(), report))
    assert (card.data.license, card.data.base_model) == ("llama2", None)
    for fact in ("Data: private data", "| 20.00 |", "| 40.00 |", "from_pretrained"):
        assert fact in card.text


@pytest.mark.parametrize("readme", [None, "no front matter", "---\n[broken\n---\n", "---\n- a list\n---\n"])
def test_the_card_says_what_it_does_not_know(tmp_path, readme):
    if readme:
        (tmp_path / "README.md").write_text(readme)
    card = model_card(Mask(None, "a`b\n# c", str(tmp_path)), FormatOptions(format="packed"), None)
    assert ModelCard(card).data.license is None
    for fact in ("not found", "Not measured", "unstructured", "import maskllm", "`` a`b # c ``"):
        assert fact in card


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("format", ["hf", "packed", "packed-int4", "npz"])
def test_the_card_names_no_local_path_and_says_how_to_install(version, format, tmp_path):
    secret = tmp_path / "secret"
    data = ["0.5", f"{secret}/a.jsonl", "secret.jsonl", "secret/b", "s3://secret/c", "allenai/c4:en"]
    report = RunReport.load(FIXTURES / f"report-v{version}")
    report = replace(report, model=f"{secret}/base", prior=f"{secret}/secret-run", data=data)
    card = model_card(Mask(Pattern(2, 4), "learned", report.model), FormatOptions(format=format), report)
    assert "secret" not in card
    for fact in ("`base`", "Data: private data, `allenai/c4:en`\n", "pip install"):
        assert fact in card
    if format == "packed-int4":  # its own figure, and never that of the unrounded model
        assert "20.00" not in card and ("Not measured" if version == 1 else "| 22.50 |") in card


def test_a_local_copy_of_a_data_set_is_not_named_like_one_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret/copy").mkdir(parents=True)
    card = model_card(Mask(None, "wanda", "base"), FormatOptions(), None, ("secret/copy:en", "allenai/c4:en"))
    assert "Data: private data, `allenai/c4:en`\n" in card


def test_eval_writes_its_latest_results_into_the_card_and_keeps_the_rest(tokenizer, text_file, tmp_path):
    model, out = tiny_model(), tmp_path / "export"
    export_model(model, tokenizer, make_mask(model), out)
    with (out / "README.md").open("a") as card:
        card.write("\nThe owner's own words.\n")
    command = ("eval", "--model", out, "--data", text_file, "--update-card", "--max-tokens")
    first, second = (f"{run_json(*command, tokens)['loss']:.4f}" for tokens in (40, 80))
    card = ModelCard.load(out / "README.md").text
    assert second in card and "owner's own words" in card and "from_pretrained" in card
    for gone in (first, "Not measured", str(tmp_path), str(text_file.parent), text_file.name):
        assert gone not in card


def test_a_runs_pass_goes_only_to_exports_of_the_weights_that_it_judged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny_model("dense")
    report = RunReport.load(FIXTURES / "report-v3")
    passed = replace(report.decision, outcome="pass", reasons=[TAUGHT])
    save_report(replace(report, decision=passed), Path("run"))
    make_mask(load_model(ModelOptions(model="dense"))).save(Path("run/mask.safetensors"))
    for n, flags in enumerate([["packed"], ["packed-int4"], ["packed", "--fp8-head"]]):
        run_json("export", "--model", "dense", "--mask", "run", "--out", f"out{n}", "--format", *flags)
        card = Path(f"out{n}/README.md").read_text()
        assert (passed.headline in card, TAUGHT in card) == (n == 0, True)
