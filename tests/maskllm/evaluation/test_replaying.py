"""What `eval` makes of replies that we script, and serve to it over HTTP on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from support.cli import run_cli

pytestmark = pytest.mark.slow

ESSAY = "There are many things to say about {}, and this reply says a few of them at some length."
KEYS = {}  # the last that each model was sent


class Scripted(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(200, {"data": [{"id": "model"}]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        KEYS[self.path.split("/")[1]] = self.headers["Authorization"]
        text = self.server.scripts[self.path.split("/")[1]](request["messages"][-1]["content"])
        if text is None:
            return self.send(400, {"error": {"message": "refused"}})
        choice = {"message": {"content": text}, "finish_reason": "length" if text.endswith("…") else "stop"}
        return self.send(200, {"choices": [choice]})

    def send(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def decide(tmp_path, monkeypatch):
    """Each model is a function of the prompt, which is a number. The margin is 10 points."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}/{{}}/v1".format

        def decide(dense, sparse, label=None, *flags, judge=None, numbers=range(50), records=None, more=()):
            server.scripts = {
                "dense": lambda n: dense(int(n)),
                "sparse": lambda n: sparse(int(n)),
                "judge": judge,
            }
            records = records or [
                {"prompt": str(n)} | ({"answer": label(n)} if label else {}) for n in numbers
            ]
            Path("log.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
            models = (
                "--model",
                url("sparse"),
                "--reference",
                url("dense"),
                "--judge",
                url("judge") if judge else "",
            )
            code, out, err = run_cli(
                "eval", *models, "--prompts", "log.jsonl", *more, "--margin", 10, *flags, "--json"
            )
            assert code < 2, err
            decision = json.loads(out)["decision"]
            assert code == (decision["outcome"] != "pass")
            return decision | {"reasons": " ".join(decision["reasons"])}

        yield decide
        server.shutdown()


def brief(decision):
    return (
        decision["outcome"],
        decision["metric"],
        decision["difference"] and round(decision["difference"], 6),
    )


def test_a_marked_answer_needs_no_flag(decide):
    label, dense = (lambda n: f"{ESSAY}\n#### {n},000"), (lambda n: f"{ESSAY} So \\boxed{{{n}000.0}}.")
    found = decide(dense, lambda n: f"{ESSAY}\n#### ${n + n % 2}000", label, numbers=range(1, 51))
    assert (found["dense"], *brief(found)) == (100, "fail", "exact_match", -50)


def test_labels_that_neither_model_meets_pass_nothing_until_the_answer_is_picked_out(decide):
    models = (lambda n: f"I say {n}!"), (lambda n: f"It is {n}!"), str
    assert decide(*models)["outcome"] == "undecided"
    assert brief(decide(*models, "--answer", r"(\d+)!")) == ("pass", "exact_match", 0)


def test_a_scorer_gives_graded_scores(decide):
    Path("score.py").write_text(
        "def near(record, reply):\n    return 1 - abs(int(reply) - int(record['prompt'])) / 4"
    )
    assert brief(decide(str, lambda n: str(n + 1), None, "--scorer", "score.py:near")) == (
        "fail",
        "score",
        -25,
    )


@pytest.mark.parametrize("label", [None, lambda n: ESSAY.format("the log")])
def test_free_text_is_not_judged_without_a_judge(decide, label):
    found = decide(ESSAY.format, ESSAY.format, label)
    assert brief(found) == ("undecided", "perplexity", None) and "--judge" in found["reasons"]


def test_a_few_short_answers_do_not_stand_for_a_log_of_free_text(decide):
    def model(n):
        return ESSAY if n % 3 == 0 else "yes"

    assert decide(model, model, numbers=range(90))["outcome"] == "undecided"


def test_a_judge_is_asked_in_both_orders(decide):
    def fair(question):
        parts = question.split("Reply A:")[1].split("Reply B:")
        a, b = ("rubbish" in part or '""' in part for part in parts)
        return f"Thinking of [[A]]... [[{'C' if a == b else 'B' if a else 'A'}]]"

    def half_rubbish(n):
        return ESSAY.format("rubbish" if n % 2 else "it")

    assert brief(decide(ESSAY.format, half_rubbish, judge=fair)) == ("fail", "model_judged", -50)
    reworded = decide(ESSAY.format, lambda n: ESSAY.format("it"), judge=fair)
    assert brief(reworded) == ("pass", "model_judged", 0)
    assert brief(decide(ESSAY.format, half_rubbish, judge=lambda _: "[[A]]")) == (
        "undecided",
        "model_judged",
        0,
    )
    blind = decide(ESSAY.format, half_rubbish, judge=lambda _: "[[C]]")
    assert blind["outcome"] == "undecided" and "an empty one" in blind["reasons"]
    silent = decide(ESSAY.format, half_rubbish, judge=lambda _: None)
    assert (silent["outcome"], silent["failed_requests"]) == ("undecided", 50)


@pytest.mark.parametrize(
    ("gate", "broken"),
    [("no_loop", "the value of " * 20), ("stop_rate", "{}…"), ("valid_json", '{"a": '), ("not_empty", "")],
)
def test_each_gate_fails_a_model_whose_score_is_as_good(decide, gate, broken):
    Path("score.py").write_text("def always(record, reply):\n    return 1")
    found = decide(lambda n: "{}", lambda n: broken if n % 2 else "{}", None, "--scorer", "score.py:always")
    outcomes = {check["metric"]: check["outcome"] for check in found["checks"]}
    assert (found["outcome"], outcomes["score"], outcomes[gate]) == ("fail", "pass", "fail")


def test_a_failed_request_is_counted_and_never_scored(decide):
    found = decide(str, lambda n: None if n == 7 else str(n), str)
    assert (found["outcome"], found["sparse"], found["examples"], found["failed_requests"]) == (
        "pass",
        100,
        49,
        1,
    )
    found = decide(str, lambda n: None if n < 10 else str(n), str)
    assert (found["outcome"], found["sparse"]) == ("undecided", 100) and "10 of 50" in found["reasons"]


def test_repeats_and_the_turns_of_a_conversation_count_once(decide):
    found = decide(str, str, str, numbers=[1, 2, 3] * 20)
    assert (found["outcome"], found["examples"]) == ("undecided", 3)
    turns = [{"role": role, "content": str(n)} for n in range(40) for role in ("user", "assistant")]
    assert decide(str, str, records=[{"messages": turns[:end]} for end in range(2, 81, 2)])["examples"] == 1


def test_slices_name_the_field_that_broke_and_no_rare_label(decide):
    def right(n):
        return json.dumps({"intent": "book", "city": "Oslo", f"note{n}": 1})

    found = decide(right, lambda n: right(n).replace("Oslo", "Rome" if n % 2 else "Oslo"), right)
    fields = {x["name"]: (x["sparse"], x["harmed"]) for x in found["slices"] if x["kind"] == "JSON field"}
    assert fields == {"city": (50, True), "intent": (100, False), "(others)": (100, False)}


def test_a_source_that_broke_is_pointed_out_when_the_average_passes(decide):
    Path("small.jsonl").write_text(
        "".join(f'{{"prompt": "{n}", "answer": "{n}"}}\n' for n in range(500, 508))
    )
    found = decide(str, lambda n: str(n * (n < 500)), str, numbers=range(160), more=["small.jsonl"])
    sources = {x["name"]: x["sparse"] for x in found["slices"] if x["kind"] == "source"}
    assert (found["outcome"], sources) == ("pass", {"log.jsonl": 100, "small.jsonl": 0})
    assert "see the scores by source" in found["reasons"]


def test_a_judge_and_the_users_servers_never_get_each_others_key(decide, monkeypatch):
    monkeypatch.setenv("MASKLLM_API_KEY", "ours")
    monkeypatch.setenv("OPENAI_API_KEY", "theirs")
    decide(ESSAY.format, lambda n: ESSAY, judge=lambda _: "[[C]]", numbers=[1])
    assert dict(KEYS) == {"dense": "Bearer ours", "sparse": "Bearer ours", "judge": "Bearer theirs"}


def test_one_long_conversation_among_short_ones_is_little_evidence(decide):
    turns = [{"role": role, "content": str(n)} for n in range(40) for role in ("user", "assistant")]
    long = [{"messages": turns[:end]} for end in range(2, 81, 2)]
    short = [{"messages": turns[start : start + 2]} for start in range(2, 80, 2)]
    assert decide(str, str, records=short)["outcome"] == "pass"
    found = decide(str, str, records=long + short)
    assert (found["outcome"], found["examples"]) == ("undecided", 3)  # 79² / (40² + 39)


def test_a_gain_on_the_task_does_not_make_up_for_failed_requests(decide):
    found = decide(lambda n: str(n * (n % 2)), lambda n: None if n < 15 else str(n), str, numbers=range(60))
    assert found["low"] > 25 and found["outcome"] == "undecided" and "could hide" in found["reasons"]


@pytest.mark.parametrize("judge", [lambda question: question, lambda _: "It may be [[C]], but then…"])
def test_a_judge_that_echoes_or_is_cut_off_declares_no_tie(decide, judge):
    found = decide(ESSAY.format, lambda n: ESSAY.format("rubbish"), judge=judge)
    assert (found["outcome"], found["failed_requests"]) == ("undecided", 50)


@pytest.mark.parametrize(("reply", "outcome"), [('{"a": [1, 2]}', "fail"), ('{"a": [true, 2.0]}', "pass")])
def test_a_number_is_not_a_truth_value(decide, reply, outcome):
    def right(_):
        return '{"a": [true, 2]}'

    assert decide(right, lambda _: reply, right)["outcome"] == outcome
