"""Answers that a real server gives only by mishap. tests/serve asks a real one."""

import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from maskllm.errors import UserError
from maskllm.inference.checks import is_answer, loops
from maskllm.inference.http_engine import OverHttp
from maskllm.inference.replies import Prompt, ToolCall
from support.templates import TOOLS


def chat(finish="stop", **message):
    return 200, {
        "choices": [{"message": message, "finish_reason": finish}],
        "usage": {"completion_tokens": 7},
    }


def calling(arguments):
    return chat(
        content=None, tool_calls=[{"type": "function", "function": {"name": "tide", "arguments": arguments}}]
    )


ANSWERS = {
    "plain": [chat(content="<think>Hm.</think>At noon.")],
    "busy": [(429, {}), chat(content="At noon.")],
    "refused": [(400, {"error": {"message": "too long"}})],
    "odd": [(200, {"choices": []})],
    "call": [calling('{"port": "Dover"}')],
    "broken call": [calling('{"port": ')],
    "thinks": [chat("length", content=None, reasoning="At noon.")],
    "loops": [chat("length", content="It is" + " the value of" * 8)],
    "base": [
        (400, {"error": "no chat template"}),
        (200, {"choices": [{"text": "ball", "finish_reason": "stop"}]}),
    ],
}


@pytest.fixture
def server():
    waiting = {name: iter(answers) for name, answers in ANSWERS.items()}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            allowed = self.headers["Authorization"] == "Bearer sesame"
            self.answer(200 if allowed else 401, {"data": [{"id": name} for name in found.models]})

        def do_POST(self):
            found.requests.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.answer(*next(waiting[body.get("prompt") or body["messages"][-1]["content"]]))

        def answer(self, status, body):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as found:
        found.url, found.models, found.requests = f"http://127.0.0.1:{found.server_port}/v1", ["one"], []
        threading.Thread(target=found.serve_forever, args=[0.01]).start()
        yield found
        found.shutdown()


def test_each_prompt_gets_a_reply_or_the_cause_of_its_failure(server, monkeypatch):
    monkeypatch.setenv("MASKLLM_API_KEY", "sesame")
    with closing(OverHttp(server.url)) as engine:
        replies = dict(zip(ANSWERS, engine([Prompt(content=name) for name in ANSWERS], 9), strict=True))
    assert [name for name, reply in replies.items() if is_answer(reply, "at noon")] == ["plain", "busy"]
    assert [name for name, reply in replies.items() if reply.error] == ["refused", "odd"]
    assert [name for name, reply in replies.items() if reply.unreadable] == ["broken call", "thinks"]
    assert [name for name, reply in replies.items() if loops(reply)] == ["loops"]
    assert replies["call"].calls == (ToolCall("tide", {"port": "Dover"}),) and replies["base"].text == "ball"
    assert "too long" in replies["refused"].error and replies["plain"].length == 7
    assert {(x["model"], x["max_tokens"], x["temperature"]) for x in server.requests} == {("one", 9, 0)}


def test_a_chat_is_sent_whole_to_the_model_that_is_named(server, monkeypatch):
    for held, wanted in (("OPENAI_API_KEY", "MASKLLM_API_KEY"), ("MASKLLM_API_KEY", "OPENAI_API_KEY")):
        monkeypatch.setenv(held, "sesame")
        monkeypatch.delenv(wanted, raising=False)
        with pytest.raises(UserError, match=f"401.*{wanted}"):  # the key for another server is not sent
            OverHttp(server.url, key_variable=wanted)
    server.models.append("two")
    with pytest.raises(UserError, match=r"serves 2 models \(one, two\)"):
        OverHttp(server.url)
    call = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": {"port": "Dover"}}}
    turns = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "plain"}]
    with closing(OverHttp(f"{server.url}#two")) as engine:
        engine([Prompt("", turns, TOOLS, template_options={"enable_thinking": False})], 9)
    (sent,) = server.requests
    assert (sent["model"], sent["tools"], sent["chat_template_kwargs"]) == (
        "two",
        TOOLS,
        {"enable_thinking": False},
    )
    assert sent["messages"][0]["tool_calls"][0]["function"]["arguments"] == '{"port": "Dover"}'
