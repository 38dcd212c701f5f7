"""The three outcomes in a browser, with long replies, long names, several sources and a deep model."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from maskllm.evaluation.deciding import decide
from maskllm.evaluation.pairs import Pair
from maskllm.evaluation.replies import side_by_side
from maskllm.inference.replies import Prompt, Reply
from maskllm.report.page import save_report
from maskllm.report.run import RunReport
from support.browser import open_page
from support.models import english

pytestmark = pytest.mark.slow

SOURCES = ["chats.jsonl", "s3://a-bucket/with/a/long/path/" + "requests_" * 6 + ".parquet", "web.txt"]
LABELS = ["card_payment_wrong_exchange_rate", "top_up_failed", "pin_blocked"]
# Each element that is clipped, that scrolls, that leaves the page or its chart, or whose text is under 11 px.
CUT_OFF = """() => [...document.body.querySelectorAll(":not(svg *), svg text")].filter(element => {
    const box = element.getBoundingClientRect(), style = getComputedStyle(element);
    const chart = element.ownerSVGElement;
    if (!box.width) return element.matches("#layers i");
    const frame = (chart ?? document.body).getBoundingClientRect();
    if (Math.max(frame.left - box.left, box.right - frame.right, box.bottom - frame.bottom) > 1) return true;
    if (chart) return parseFloat(style.fontSize) * chart.getScreenCTM().a < 11;
    const hides = style.overflow != "visible" && element.scrollHeight > element.clientHeight + 1;
    return hides || element.scrollWidth > element.clientWidth + 1 || parseFloat(style.fontSize) < 11;
}).map(element => element.outerHTML.slice(0, 100))"""


def report_with(examples, wrong):
    report, pairs = RunReport.load(Path(__file__).parents[2] / "fixtures" / "report-v2"), []
    for n in range(examples):
        prompt = Prompt(f"Question {n}", answer=LABELS[n % 3], ids=range(5 + n % 70), source=SOURCES[n % 2])
        right = Reply([1], prompt.answer, True)
        broke = n % 3 == 0 and n < 3 * wrong
        sparse = Reply([1], english()[:2500] + "x" * 200 + " THE END", True) if broke else right
        pairs.append(Pair(prompt, n, right, sparse, "exact_match", (1, not broke)))
    choices = report.choices + [
        replace(report.choices[3], format=x) for x in ("packed-fp8", "packed-fp8-dynamic")
    ]
    return replace(
        report,
        decision=decide(pairs, 1, None),
        replies=side_by_side(pairs)[:4],
        choices=[replace(x, estimated_speedups=[1 + n / 9] * 2) for n, x in enumerate(choices)],
        sources=dict.fromkeys(SOURCES, report.sources["chats.jsonl"]),
        moved={
            f"model.layers.{n}.{x}.weight": n % 7 / 20
            for n in range(80)
            for x in ("self_attn.q_proj", "mlp.up_proj")
        },
        notes=["The test set is tiny."],
    )


def test_each_outcome_opens_the_report_and_nothing_is_cut_off(tmp_path):
    with open_page("about:blank") as page:
        for outcome, size in {"pass": (1500, 1), "fail": (300, 60), "undecided": (60, 1)}.items():
            save_report(report := report_with(*size), folder := tmp_path / outcome)
            assert report.decision.outcome == outcome and RunReport.load(folder).to_dict() == report.to_dict()
            for width in (1100, 390):
                page.set_viewport_size({"width": width, "height": 844})
                page.goto((folder / "report.html").as_uri())
                assert page.inner_text("h1 + #verdict b").lower().startswith(outcome)
                assert page.locator("#notes").bounding_box()["y"] < 800
                assert page.locator("#checks tbody tr").first.inner_text().split()[-1] == outcome
                assert LABELS[0] in page.inner_text("#slices") and "Question" not in page.content()
                assert page.locator("#layers i").count() == 160
                for shown in ("Dense int4†", "times dense", "% of dense"):
                    assert shown in page.locator("#plots").text_content()
                assert page.evaluate(CUT_OFF) == []
                if pictures := os.environ.get("MASKLLM_SCREENSHOTS"):
                    page.screenshot(path=f"{pictures}/{outcome}-{width}.png", full_page=True)
                page.click("a[href*=private]")
                assert page.is_visible("#private") and "THE END" in page.locator(".pair").first.inner_text()
                assert page.evaluate(CUT_OFF) == []
