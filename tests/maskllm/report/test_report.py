import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st

from maskllm.errors import UserError
from maskllm.report import RunReport, charts, model_card, sample_generations
from support.browser import open_page
from support.models import tiny_model

FIXTURE = Path(__file__).parents[2] / "fixtures" / "report-v1"
MARKUP = '</td></pre>"><img src="x.png"><script>throw 1</script> `a` | {{ 1 + 1 }}'


@pytest.fixture
def report():
    return RunReport.load(FIXTURE)


def test_a_stored_report_opens_and_survives_saving(report, tmp_path):
    assert report.perplexity == {"dense": 10.0, "prior": 40.0, "sparsegpt_update": 25.0, "learned": 20.0}
    assert report.gpu_hours == 3.0
    report.save(tmp_path)
    assert RunReport.load(tmp_path) == report
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.html", "report.json"]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 2}, "version 2.*Upgrade"), ({"perplexity": 3}, "not a whole run report")],
)
def test_a_newer_or_damaged_report_is_refused(tmp_path, change, message):
    path = Path(shutil.copy(FIXTURE / "report.json", tmp_path))
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=message):
        RunReport.load(tmp_path)


def test_a_ruined_model_still_gets_its_report(report, tmp_path):
    history = [{"step": 0, "loss": math.nan, "changed": 0.0, "validation_loss": math.inf}]
    scores = {"dense": 10.0, "prior": math.inf, "learned": math.inf}
    replace(report, perplexity=scores, history=history, best_step=0, moved={"h.0.w": 0.0}).save(tmp_path)
    assert RunReport.load(tmp_path).perplexity == scores
    assert "did not improve on the prior" in (tmp_path / "report.html").read_text()


def test_the_page_shows_the_run_and_keeps_text_as_text(report, tmp_path):
    generations = {"dense": {MARKUP: "one"}, "learned": {MARKUP: MARKUP}}
    moved = report.moved | {f"h.1.{MARKUP}": 0.1}
    texts = {"model": MARKUP, "command": MARKUP, "notes": [MARKUP], "data": [MARKUP], "prior": MARKUP}
    replace(report, generations=generations, moved=moved, **texts).save(tmp_path)
    url = (tmp_path / "report.html").as_uri()
    with open_page(url) as page:
        assert page.locator("#quality .figure").all_inner_texts() == ["10.00", "40.00", "25.00", "20.00"]
        widths = [bar.bounding_box()["width"] for bar in page.locator("#quality div").all()]
        assert [width / widths[0] for width in widths] == pytest.approx([1, 4, 2.5, 2], abs=0.02)
        assert "100% above the dense" in page.inner_text("#verdict")
        assert page.locator("#curves polyline").count() == 3
        assert page.get_by_title("Block 1, mlp.up_proj: 25.00%").is_visible()
        assert page.get_by_title("Block 1, self_attn.q_proj: not pruned").count() == 1
        assert page.locator("#generations td").all_inner_texts() == [MARKUP + "one", MARKUP * 2]
        assert page.inner_text("#command") == MARKUP
        assert "GPU hours\n3.00" in page.inner_text("dl")
        assert page.locator("img, script, link").count() == 0
        assert (page.requested, page.errors) == ([url], [])
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=20), st.integers(1, 100))
def test_a_curve_stays_small_and_inside_its_axes(values, repeats):
    history = [{"step": step, "loss": value} for step, value in enumerate(values * repeats)]
    chart = charts.line_chart(history, "loss")
    assert len(chart.points) <= charts.MAX_POINTS
    assert all(0 <= x <= charts.WIDTH and 0 <= y <= charts.HEIGHT for x, y in chart.points)
    assert len({text for _, text in chart.y_ticks}) == len(chart.y_ticks) >= 2


def test_a_point_lies_on_the_ticks_that_name_it():
    chart = charts.line_chart(
        [{"step": 0, "changed": 0.0}, {"step": 20, "changed": 0.04}], "changed", percent=True
    )
    x, y = chart.points[-1]
    assert (dict(chart.x_ticks)[x], dict(chart.y_ticks)[y]) == ("20", "4%")


def test_generations_are_the_greedy_continuation(tokenizer):
    model = tiny_model("gpt2", max_position_embeddings=24, eos_token_id=None, initializer_range=0.5)
    ids = tokenizer("The value").input_ids
    start = len(ids)
    while len(ids) < 24:
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    expected = {"The value": tokenizer.decode(ids[start:], skip_special_tokens=True)}
    assert sample_generations(model, tokenizer, ["The value", "too long " * 30]) == expected


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_card_carries_the_licence_the_data_and_the_figures(report, tmp_path, start, newline):
    (tmp_path / "README.md").write_text(
        f"{start}---\nlicense: llama2\n---\n# Base\n", "utf-8", newline=newline
    )
    report = replace(report, model=str(tmp_path))
    card = ModelCard(model_card(model="run/model", method="learned", pattern="2:4", report=report))
    assert (card.data.license, card.data.base_model) == ("llama2", None)
    for fact in ("`c4.jsonl.gz`", "| 20.00 |", "| 40.00 |", "from_pretrained"):
        assert fact in card.text


@pytest.mark.parametrize("readme", [None, "no front matter", "---\n[broken\n---\n", "---\n- a list\n---\n"])
def test_the_card_says_what_it_does_not_know(tmp_path, readme):
    if readme:
        (tmp_path / "README.md").write_text(readme)
    card = model_card(model=str(tmp_path), method="wanda", pattern=None, format="packed", data=["a`b\n# c"])
    assert ModelCard(card).data.license is None
    for fact in ("not found", "Not measured", "unstructured", "import maskllm", "`` a`b # c ``"):
        assert fact in card
