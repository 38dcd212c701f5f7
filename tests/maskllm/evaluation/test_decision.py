"""Decisions on a tiny classifier that is tuned here, by `eval` and by a run."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch

import maskllm
from support.cli import run_cli, run_json
from support.models import english, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.slow

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:\n{% endif %}"
)
LABELS = {"list": "red", "class": "blue", "name": "green", "value": "black"}
TEXT = english()[:600]


def chat(number, labels=LABELS):
    word = list(LABELS)[number % 4]
    return [
        {"role": "user", "content": f"{number:04} {word}"},
        {"role": "assistant", "content": labels[word]},
    ]


def write(path, chats):
    Path(path).write_text("".join(json.dumps({"messages": each}) + "\n" for each in chats))


def tune(model, tokenizer, labels, text=""):
    optimizer = torch.optim.Adam(model.requires_grad_().parameters(), 5e-3)
    for step in range(100):
        chats = [chat(n, labels) for n in torch.randint(10_000, (16,)).tolist()]
        batch = tokenizer(
            tokenizer.apply_chat_template(chats, tokenize=False), padding=True, return_tensors="pt"
        )
        loss = model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss
        if text and step % 4 == 0:
            ids = tokenizer(text, return_tensors="pt").input_ids[:, :256]
            loss = loss + model(ids, labels=ids).loss
        optimizer.zero_grad(), loss.backward(), optimizer.step()


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """`dense` is always right. `worse` mistakes one class in four, and has learned a text as well."""
    folder, tokenizer = tmp_path_factory.mktemp("classifier"), tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    for name, labels, text in [("dense", LABELS, ""), ("worse", LABELS | {"value": "red"}, TEXT)]:
        tune(model := tiny_model(), tokenizer, labels, text)
        model.save_pretrained(folder / name), tokenizer.save_pretrained(folder / name)
    write(folder / "log.jsonl", map(chat, range(400)))
    write(folder / "unlabelled.jsonl", (chat(n)[:1] for n in range(400)))
    (folder / "text.txt").write_text(TEXT)
    return folder


@pytest.fixture(autouse=True)
def in_work(work, monkeypatch):
    monkeypatch.chdir(work)
    monkeypatch.setenv("XDG_CACHE_HOME", str(work / "cache"))


def decide(model, *flags):
    code, out, err = run_cli("eval", "--model", model, "--reference", "dense", *flags, "--json")
    assert code < 2, err
    return code, json.loads(out)


def test_a_fall_in_exact_match_fails_although_perplexity_is_lower():
    code, found = decide("worse", "--prompts", "log.jsonl", "--data", "text.txt", "--reply-tokens", 8)
    decision = found["decision"]
    assert found["perplexity_ratio"] < 0.92 and code == 0  # only --margin makes it a gate
    assert (decision["outcome"], decision["metric"], decision["examples"]) == ("fail", "exact_match", 400)
    assert (decision["dense"], decision["sparse"], decision["difference"]) == (100, 75, -25)
    assert decision["low"] < -25 < decision["high"] < -20
    assert [x["name"] for x in decision["slices"] if x["harmed"] and x["kind"] == "label"] == ["black"]
    assert found["results"][0]["replies"][0]["expected"] == "black"


def test_the_manuals_gate_stops_the_worse_model_and_lets_an_equal_one_through():
    manual = (Path(__file__).parents[3] / "docs" / "evaluation.md").read_text()
    flags = shlex.split(re.search(r"^maskllm eval .* --prompts \S+ (.*)", manual, re.MULTILINE)[1])
    found = [decide(model, "--prompts", "log.jsonl", *flags) for model in ("worse", "dense")]
    assert [(code, each["decision"]["outcome"]) for code, each in found] == [(1, "fail"), (0, "pass")]


def test_labelling_only_the_prompts_that_differ_settles_it(tmp_path):
    flags = ("--private-out", tmp_path, "--margin", 1, "--reply-tokens", 8, "--prompts", "unlabelled.jsonl")
    code, found = decide("worse", *flags)
    decision = found["decision"]
    assert (code, decision["outcome"], decision["metric"]) == (1, "undecided", "same_answer")
    assert (found["same_answer"], decision["needed"], decision["noise_floor"]) == (0.75, 100, 100)
    records = [json.loads(line)["messages"] for line in Path(found["to_label"]).read_text().splitlines()]
    assert records == [chat(n)[:1] for n in range(3, 400, 4)]
    for label, outcome, difference in [
        ("black", "fail", -25),
        ("red", "pass", 25),
        ("white", "undecided", 0),
    ]:
        write(
            tmp_path / "labels.jsonl",
            ([*turns, {"role": "assistant", "content": label}] for turns in records),
        )
        decision = decide("worse", *flags, tmp_path / "labels.jsonl")[1]["decision"]
        assert (decision["outcome"], decision["difference"], decision["examples"]) == (
            outcome,
            difference,
            400,
        )


RUN = {"model": "dense", "steps": 2, "seq_len": 64, "prior": "magnitude", "calibration_samples": 2}


def test_a_run_on_two_replies_cannot_tell():
    write("two.jsonl", map(chat, (500, 501)))
    splits = {"data": "log.jsonl", "validation_data": "log.jsonl", "test_data": "two.jsonl"}
    decision = maskllm.run(**RUN, **splits, out="two").decision
    assert (decision.outcome, decision.examples) == ("undecided", 2) and decision.needed > 100


def test_a_run_decides_as_eval_does_on_its_export_and_never_on_what_it_learned(tmp_path):
    write("test.jsonl", map(chat, range(1000, 1100)))
    splits = {"data": "log.jsonl", "validation_data": "log.jsonl", "test_data": "test.jsonl"}
    report = maskllm.run(**RUN, **splits, out="run", loss="next-token", margin=5)
    decision = report.decision
    assert "not from sparsity" in " ".join(report.verdict.reasons)
    assert "trained" not in Path("run/report.html").read_text()  # its weights are frozen
    assert decision.headline in Path("run/model/README.md").read_text()
    assert json.loads(Path("run/report.json").read_text())["decision"]["outcome"] == decision.outcome

    write("some-learned.jsonl", map(chat, [*range(1000, 1100), *range(10)]))
    flags = ("--margin", 5, "--reply-tokens", report.reply_tokens, "--prompts")
    expected = decide("run/model", *flags, "some-learned.jsonl")[1]["decision"]
    assert expected["examples"] == 100 and "10 prompts were left out" in expected["reasons"][-1]
    assert "not from sparsity" in " ".join(expected["reasons"])
    for name in ("outcome", "metric", "dense", "sparse", "low", "high", "examples"):
        assert getattr(decision, name) == expected[name]

    run_json("export", "--model", "run/model", "--format", "packed", "--out", tmp_path / "elsewhere")
    assert not list((tmp_path / "elsewhere").glob("*private*"))
    for model in (["run/model"], [tmp_path / "elsewhere"], ["dense", "--mask", "run"]):
        code, _, err = run_cli("eval", "--model", *model, "--reference", "dense", *flags, "unlabelled.jsonl")
        assert code == 2 and "learned from 400 of these 400" in err
    assert (
        decide("run/model", "--prompts", "log.jsonl", "--reply-tokens", 8)[1]["decision"]["outcome"] != "pass"
    )


def test_a_runs_scorer_gets_the_records_own_fields():
    records = [{"messages": chat(n), "points": n % 2} for n in range(1000, 1020)]
    Path("points.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    Path("points.py").write_text("def score(record, reply):\n    return record['points']")
    splits = {"data": "log.jsonl", "validation_data": "log.jsonl", "test_data": "points.jsonl"}
    decision = maskllm.run(**RUN, **splits, out="scored", scorer="points.py:score").decision
    assert (decision.metric, decision.dense, decision.examples) == ("score", 50, 20)


@pytest.mark.parametrize("option", ["prompts", "data"])
def test_a_run_on_its_own_replies_takes_them_for_no_labels(option):
    write("requests.jsonl", (chat(n)[:1] for n in range(1000)))
    splits = {option: "requests.jsonl", "engine": "transformers", "batch_size": 1}
    decision = maskllm.run(**RUN, **splits, out=option, pattern="1:8").decision
    assert (decision.metric, decision.noise_floor) == ("same_answer", 100) and decision.outcome != "pass"
    files = (f"{option}/held-out.private.jsonl", f"{option}/to-label.private.jsonl")
    again = decide(
        f"{option}/model", "--reply-tokens", 48, "--private-out", "own-labels", "--prompts", files[0]
    )[1]
    assert (again["decision"]["sparse"], again["decision"]["examples"]) == (
        decision.sparse,
        decision.examples,
    )
    assert Path(again["to_label"]).read_text() == Path(files[1]).read_text()


def test_a_run_cannot_pass_a_rounded_head_that_it_did_not_judge():
    write("few.jsonl", map(chat, range(1000, 1020)))
    Path("always.py").write_text("def score(record, reply):\n    return 1")
    splits = {"data": "log.jsonl", "validation_data": "log.jsonl", "test_data": "few.jsonl"}
    settings = {"scorer": "always.py:score", "margin": 50, "format": "packed", "fp8_head": True}
    decision = maskllm.run(**RUN, **splits, **settings, out="head").decision
    assert {check.outcome for check in decision.checks} == {"pass"}
    assert decision.outcome == "undecided" and "16-bit head" in " ".join(decision.reasons)
