import html
import json
import math
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from maskllm.errors import UserError
from maskllm.report import charts
from maskllm.report.page import add_speedups, save_report
from maskllm.report.run import RunReport
from support.browser import open_page

FIXTURE = Path(__file__).parents[2] / "fixtures" / "report-v2"
MARKUP = '</td></pre>"><img src="x.png"><script>throw 1</script> `a` | {{ 1 + 1 }}'


@pytest.fixture
def report():
    return RunReport.load(FIXTURE)


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_stored_report_opens_and_survives_saving(version, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where there is a runs/, saving hides that folder in the report's command
    report = RunReport.load(FIXTURE.with_name(f"report-v{version}"))
    assert (report.verdict is None, len(report.choices)) == ((True, 0) if version == 1 else (False, 5))
    assert report.perplexity == {"dense": 10.0, "prior": 40.0, "sparsegpt_update": 25.0, "learned": 20.0}
    assert (report.decision and report.decision.outcome) == ("fail" if version >= 3 else None)
    assert report.gpu_hours == 3.0
    assert [bool(x.speedups) for x in report.choices] == [version == 4] * len(report.choices)
    save_report(report, tmp_path)
    assert RunReport.load(tmp_path) == report
    quoting = {
        x.name for x in tmp_path.iterdir() if re.search('[">] c["<]', x.read_text())
    }  # its sample text
    assert quoting == {"examples.private.html", "examples.private.json"}
    (tmp_path / "examples.private.json").unlink()
    assert RunReport.load(tmp_path) == replace(report, replies=[])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 5}, "version 5.*Upgrade"),
        ({"choices": [{}]}, "is damaged"),
        ({"perplexity": 3}, "is damaged"),
    ],
)
def test_a_newer_or_damaged_report_is_refused(tmp_path, change, message):
    path = Path(shutil.copy(FIXTURE / "report.json", tmp_path))
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=message):
        RunReport.load(tmp_path)


def test_a_ruined_model_still_gets_its_report(report, tmp_path):
    history = [{"step": 0, "loss": math.nan, "changed": 0.0, "validation_loss": math.inf}]
    scores = {"dense": 10.0, "prior": math.inf, "learned": math.inf}
    save_report(
        replace(report, perplexity=scores, history=history, best_step=0, moved={"h.0.w": 0.0}), tmp_path
    )
    assert RunReport.load(tmp_path).perplexity == scores
    assert "did not improve on the prior" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_the_report_names_files_without_their_folders(report, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "acme").mkdir()
    model, data = "/home/ann/acme/tuned", "s3://acme/logs/chats.jsonl"
    command = f"maskllm run --model {model} --data {data} --out '/srv/for acme/run' --prior org/mask"
    named = {
        "model": model,
        "data": [data, "acme/x.txt"],
        "prior": "~/acme/mask.pt",
        "notes": [f"See {data}."],
    }
    sources = dict(zip([data, "./acme/chats.jsonl"], report.sources.values(), strict=True))
    save_report(replace(report, command=command, sources=sources, **named), tmp_path)
    for name in ("report.html", "report.json"):
        text = html.unescape((tmp_path / name).read_text())
        assert "acme" not in text
        assert "--model .../tuned --data .../chats.jsonl --out '.../run' --prior org/mask" in text
    stored = RunReport.load(tmp_path).sources
    assert stored == dict(zip([".../chats.jsonl", ".../chats.jsonl (2)"], sources.values(), strict=True))


def test_the_page_shows_the_run_and_keeps_text_as_text(report, tmp_path):
    replies = [report.replies[0] | {"prompt": MARKUP, "dense_reply": "one", "reply": MARKUP}] * 4
    sources = report.sources | {MARKUP: report.sources["c4.jsonl.gz"]}
    moved = report.moved | {f"h.1.{MARKUP}": 0.1}
    texts = {"model": MARKUP, "command": MARKUP, "notes": [MARKUP], "data": [MARKUP], "prior": MARKUP}
    choices = [replace(x, estimated_speedups=[1.2, 1.1]) for x in report.choices]
    save_report(
        replace(report, replies=replies, sources=sources, moved=moved, choices=choices, **texts), tmp_path
    )
    add_speedups(str(tmp_path), "packed-int4", {1: 1.07, 16: 1.0, 64: 0.98}, "fp8", MARKUP)
    url = (tmp_path / "report.html").as_uri()
    with open_page(url) as page:
        assert page.locator("#quality .figure").all_inner_texts() == ["10.00", "40.00", "25.00", "20.00"]
        widths = [bar.bounding_box()["width"] for bar in page.locator("#quality div").all()]
        assert [width / widths[0] for width in widths] == pytest.approx([1, 4, 2.5, 2], abs=0.02)
        assert "100% above the dense" in page.inner_text("#learning")
        assert page.inner_text("h1 + #verdict b") == "Fail: do not ship the sparse model."
        rows = [row.locator("td").all_inner_texts() for row in page.locator("#choices tbody tr").all()]
        assert rows[4] == ["22.50", "+125.0% ±10.0", "168 kB", "1.07×", "0.98×"]  # noqa: RUF001
        assert [cell[-1] for cell in rows[3][3:]] == ["†", "†"]  # estimated
        assert page.inner_text(".timed").startswith(f"Measured for {MARKUP}: packed-int4 has 1.07")
        dots = [dot.bounding_box() for dot in page.locator("#plots figure").first.locator("[id^=dot-]").all()]
        assert sorted(range(5), key=lambda n: dots[n]["x"]) == [4, 2, 1, 3, 0]
        assert sorted(range(5), key=lambda n: -dots[n]["y"]) == [0, 1, 2, 3, 4]
        assert page.locator("#sources tbody tr").first.inner_text().split()[-2:] == ["5.50", "+10%"]
        assert page.locator("#forecast td:first-of-type").all_inner_texts() == ["20.0", "16.9", "14.9"]
        assert page.locator("#curves #curve").count() == 3
        assert page.get_by_title("Block 1, mlp.up_proj: 25.00%").is_visible()
        assert page.get_by_title("Block 1, self_attn.q_proj: not pruned").count() == 1
        assert page.inner_text("#command") == MARKUP
        assert "GPU hours\n3.00" in page.inner_text("dl")
        assert page.locator("img, script, link").count() == 0
        assert (page.requested, page.errors) == ([url], [])
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.locator("#choices").bounding_box()["width"] <= page.locator("h1").bounding_box()["width"]
        page.click("a[href*=private]")
        assert page.locator(".pair p").all_inner_texts() == [MARKUP, "one", MARKUP] * 4


def test_the_curve_of_a_long_run_stays_small():
    history = [{"step": step, "loss": math.sin(step)} for step in range(100_000)]
    assert len(charts.line_chart(history, "loss", "Nats")) < 30_000
