import json
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from maskllm.bench import serving, steady
from maskllm.bench.serving import read_requests
from maskllm.config import Config
from maskllm.config.export import FormatOptions
from maskllm.exports.pack import pack_model
from maskllm.report.run import RunReport
from support.cli import run_cli
from support.models import stored_tokenizer, tiny_model
from support.runs import started
from support.sparse import random_mask

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
ANSWERS = ["yes", "the cat sat on the mat", "a b c"]


def save(folder, family="llama", packed=True, fp8_head=False, **sizes):
    model = tiny_model(family, **sizes)
    if packed:
        pack_model(model, random_mask(model), FormatOptions(format="packed", fp8_head=fp8_head))
    model.save_pretrained(folder)
    stored_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def prompts(tmp_path):
    records = [{"prompt": f"Question {'is ' * n}", "completion": text} for n, text in enumerate(ANSWERS)]
    (file := tmp_path / "log.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    return str(file)


def test_replies_are_as_long_as_the_logged_answers_and_fit_the_model(prompts, tmp_path):
    def lengths(file, **options):
        requests, notes = read_requests(Config(model=model, prompts=(file,), **options))
        return sorted(requests, key=lambda x: len(x.prompt)), notes

    model, tokenizer = save(tmp_path / "model"), stored_tokenizer()
    requests, notes = lengths(prompts)
    assert [x.reply_tokens for x in requests] == [
        len(tokenizer.tokenize(x)) + 1 for x in ANSWERS
    ] and not notes
    (unanswered := tmp_path / "bare.txt").write_text("Who?\nWhy not?\n")
    assert [x.reply_tokens for x in lengths(str(unanswered), reply_tokens=7)[0]] == [7, 7]
    requests, (note,) = lengths(str(unanswered))
    assert [len(x.prompt) + x.reply_tokens for x in requests] == [256, 256] and "2 prompts have no" in note


@pytest.mark.parametrize(
    "turn", [{"content": "<think>{}</think>yes"}, {"content": "yes", "reasoning_content": "{}"}]
)
def test_reasoning_counts_towards_the_length_of_a_reply(turn, tmp_path):
    model, thought, tokenizer = save(tmp_path / "model"), "the cat sat on the mat " * 4, stored_tokenizer()
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }}{% endfor %}"
    tokenizer.save_pretrained(model)
    answer = {"role": "assistant"} | {key: text.format(thought) for key, text in turn.items()}
    (file := tmp_path / "log.jsonl").write_text(
        json.dumps({"messages": [{"role": "user", "content": "Why?"}, answer]})
    )
    (request,), _ = read_requests(Config(model=model, prompts=(str(file),)))
    assert request.reply_tokens > len(tokenizer.tokenize(thought))


def test_a_file_with_no_prompts_is_refused(tmp_path):
    (file := tmp_path / "log.jsonl").write_text("\n")
    assert run_cli("bench", "--model", save(tmp_path / "model"), "--prompts", file)[0] == 2


@pytest.mark.parametrize(("least", "seconds"), [(0, 3), (10, 10)])
def test_a_timing_lasts_until_enough_has_ended_and_enough_time_has_passed(monkeypatch, least, seconds):
    waiting, steps = [], []

    def step():
        steps.append(name := waiting.pop())
        return [SimpleNamespace(request_id=name, finished=True, outputs=[SimpleNamespace(token_ids=[0])])]

    engine = SimpleNamespace(add_request=lambda name, *_: waiting.append(name), step=step, abort_request=len)
    monkeypatch.setattr(steady, "time", SimpleNamespace(perf_counter=lambda: len(steps)))
    asked = [steady.TimedRequest([5], 1)]
    assert steady.tokens_per_second(SimpleNamespace(llm_engine=engine), asked, 1, 3, least_seconds=least) == 1
    assert len(steps) == 1 + seconds


@pytest.mark.parametrize(("seconds", "count"), [(2, 3), (19, 3), (20, 1)])
def test_only_a_short_timing_is_repeated(monkeypatch, seconds, count):
    done = []
    monkeypatch.setattr(steady, "time", SimpleNamespace(perf_counter=lambda: seconds * len(done)))
    assert steady.repeated(lambda: done.append(0) or len(done)) == list(range(1, count + 1))


def test_one_pause_does_not_move_the_speed_up_and_is_reported(prompts, tmp_path, monkeypatch):
    sides = {
        "Timing sparse": {1: [120, 121, 122], 64: [130, 63, 131]},
        "Timing dense": {1: [100, 99, 101], 64: [100, 100, 100]},
    }
    monkeypatch.setattr(serving, "_rates", lambda _, label, **__: sides[label])
    found = serving.compare_served(Config(model=save(tmp_path / "model"), prompts=(prompts,), device="cpu"))
    assert [row["speedup"] for row in found["batches"]] == pytest.approx([1.21, 1.3])
    (note,) = [note for note in found["notes"] if "repeated timings" in note]
    assert "batch 64" in note and "from 0.63 to 1.31" in note


# On a clock that ticks once a step, the rate is the tokens of a step. A dense step ticks twice.
BY_STEPS = """
import sys, types
from vllm.v1.engine.llm_engine import LLMEngine
from maskllm.bench import steady
from ray_jobs.cli import main

step, ticks = LLMEngine.step, {True: 0, False: 0}
def ticking(engine):
    outputs, packed = step(engine), engine.model_config.quantization == "maskllm"
    ticks[packed] += bool(outputs) * (1 if packed else 2)
    return outputs
LLMEngine.step, steady.time = ticking, types.SimpleNamespace(perf_counter=lambda: sum(ticks.values()))
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow
def test_both_sides_do_the_same_work_in_vllm_and_the_report_gets_the_ratio(prompts, tmp_path):
    run = shutil.copytree(Path(__file__).parents[2] / "fixtures/report-v2", tmp_path / "run")
    model = save(tmp_path / "model", head_dim=32)  # the smallest that vLLM takes
    flags = ["--prompts", prompts, "--batch-sizes", "4", "--update-report", run, "--device", "cpu", "--json"]
    with started([sys.executable, "-c", BY_STEPS, "bench", "--model", model, *flags]) as bench:
        found = json.loads(bench.wait().stdout)
    assert [row["batch"] for row in found["batches"]] == [1, 4, 64]
    for row in found["batches"]:
        assert 0.8 * row["batch"] <= row["sparse_tokens_per_second"] <= row["batch"]
        assert row["speedup"] == pytest.approx(2)
    (timed,) = [choice for choice in RunReport.load(run).choices if choice.measured_speedups]
    assert (timed.format, timed.measured_against) == (
        "packed",
        "dense",
    ) and "vLLM on a CPU" in timed.measured_on
    assert "says nothing about a GPU" in found["notes"][0]


@pytest.mark.parametrize(
    ("model", "reference", "message"),
    [
        ({"packed": False}, None, "is not packed"),
        ({"family": "mixtral"}, None, "Add --reference"),
        ({}, {"packed": False, "intermediate_size": 48}, "other layers"),
        ({}, {}, "already quantized"),
        ({"fp8_head": True}, {"packed": False}, "cannot round the head"),
    ],
)
def test_what_cannot_be_compared_fairly_is_refused(prompts, tmp_path, model, reference, message):
    more = [] if reference is None else ["--reference", save(tmp_path / "dense", **reference)]
    code, _, err = run_cli("bench", "--model", save(tmp_path / "model", **model), "--prompts", prompts, *more)
    assert code == 2 and message in err
