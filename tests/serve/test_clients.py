"""Other people's clients, and our own two, against both engines."""

import io
import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import openai
import pytest
import torch

from maskllm.inference.http_engine import OverHttp
from maskllm.inference.replies import Prompt
from support.cli import run_cli
from support.serving import KEY, NAME

PROGRAMS = Path(sys.executable).parent


@pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI is retiring completions
def test_the_openai_client(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)
    assert [model.id for model in client.models.list()] == [NAME]
    common = {"model": NAME, "max_tokens": 12, "seed": 1}
    text = client.completions.create(prompt="A list is", **common).choices[0].text
    chunks = client.completions.create(prompt="A list is", stream=True, **common)
    assert "".join(chunk.choices[0].text for chunk in chunks) == text != ""
    messages = [{"role": "user", "content": "Hello"}]
    whole = client.chat.completions.create(messages=messages, logprobs=True, top_logprobs=2, **common)
    type(whole).model_validate(whole.to_dict())  # the client itself does not check what it gets
    with client.chat.completions.stream(
        messages=messages, stream_options={"include_usage": True}, **common
    ) as s:
        streamed = s.until_done().current_completion_snapshot
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert streamed.usage == whole.usage
    history = [*messages, whole.choices[0].message, *messages]
    assert client.chat.completions.create(messages=history, **common).choices
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(prompt="a", temperature=3, **common)
    assert refusal.value.param == "temperature"
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


@pytest.mark.filterwarnings("ignore:deprecated")
def test_evals_client_gets_the_greedy_text(server, stock, tokenizer, monkeypatch):
    monkeypatch.setenv("MASKLLM_API_KEY", KEY)
    with closing(OverHttp(f"{server.url}/v1")) as client:
        replies = client([Prompt(content="Hello"), Prompt(content="A list is", has_end=False)], 8)
    for reply, text in zip(replies, ("<s>user: Hello\nassistant:", "A list is"), strict=True):
        ids = tokenizer.encode(text)
        expected = tokenizer.decode(stock.generate(torch.tensor([ids]), max_new_tokens=8)[0, len(ids) :])
        assert reply.text.strip("\ufffd \n") == expected.strip("\ufffd \n") != ""


def test_lm_evaluation_harness_scores_a_local_task(server, plain, stock, tokenizer, tmp_path, monkeypatch):
    import lm_eval
    from lm_eval.tasks import TaskManager

    options = ["value", "a new object", "nothing at all"]
    questions = ["The function returns", "Each name is bound to", "An empty list holds"]
    (tmp_path / "rows.jsonl").write_text(
        "".join(json.dumps({"text": q, "label": 0}) + "\n" for q in questions)
    )
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_target": "label",
        "doc_to_choice": options,
        "metric_list": [{"metric": "acc"}],
    }
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    arguments = {"model": NAME, "base_url": f"{server.url}/v1/completions", "tokenizer": str(plain)}
    results = lm_eval.simple_evaluate(
        "local-completions",
        arguments,
        tasks=[task],
        task_manager=TaskManager(include_defaults=False),
        batch_size=4,
    )

    def likelihood(question, option):
        ids, known = tokenizer.encode(f"{question} {option}"), len(tokenizer.encode(question))
        logprobs = stock(torch.tensor([ids])).logits[0].log_softmax(-1)
        return float(logprobs[range(known - 1, len(ids) - 1), ids[known:]].sum())

    found = [reply[0] for sample in results["samples"]["local"] for reply in sample["filtered_resps"]]
    assert found == pytest.approx([likelihood(q, option) for q in questions for option in options], abs=1e-2)


def test_schemathesis_finds_no_5xx(server, tmp_path):
    # Left to itself it would name no model of ours and ask for thousands of tokens.
    spec = server.http.get("/openapi.json").json()
    for schema in spec["components"]["schemas"].values():
        fields = schema.get("properties", {})
        fields.pop("model", None)
        for name in {"max_tokens", "max_completion_tokens", "tokens_to_generate", "n"} & set(fields):
            fields[name] = {"type": "integer", "minimum": 0, "maximum": 3}
    spec["components"]["schemas"]["ChatBody"]["required"].append("max_tokens")
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    examples = os.environ.get("MASKLLM_FUZZ_EXAMPLES", "25")
    command = [PROGRAMS / "schemathesis", "run", "spec.json", "--url", server.url, "--seed", "1"]
    command += ["--checks", "not_a_server_error", "--max-examples", examples, "--phases", "examples,fuzzing"]
    command += [
        "--suppress-health-check",
        "all",
        "--request-timeout",
        "300",
        "-H",
        f"Authorization: Bearer {KEY}",
    ]
    before = server.metric("requests_total")
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert server.metric("requests_total") - before > 4 * int(examples)
    assert server.healthy()


def test_the_chat_command(server, tokenizer, monkeypatch):
    def chat(lines, *flags):
        monkeypatch.setattr("sys.stdin", io.StringIO(lines))
        return run_cli("chat", server.url.removeprefix("http://"), "--new-tokens", 3, *flags)

    monkeypatch.delenv("MASKLLM_API_KEY", raising=False)
    code, _, err = chat("A list\n")
    assert code == 2
    assert "MASKLLM_API_KEY" in err
    monkeypatch.setenv("MASKLLM_API_KEY", KEY)
    code, out, err = chat("\ufeffA list\r\n\n" + "far too long " * 2000 + "\nA set", "--raw", "--json")
    first, second = json.loads(out)["text"]
    assert (code, first[:6], second[:5]) == (1, "A list", "A set")
    assert "--max-context" in err

    before = server.metric("prompt_tokens_total")
    code, out, err = chat("Hello\n" + "far too long " * 2000 + "\nAnd then?\n/new\nBye\n", "--json")
    first, _, _ = json.loads(out)["text"]
    # The refused message is left out of the history, and /new empties it.
    chats = ["user: Hello", f"user: Hello\nassistant: {first}\nuser: And then?", "user: Bye"]
    read = sum(len(tokenizer.encode(f"<s>{text}\nassistant:")) for text in chats)
    assert server.metric("prompt_tokens_total") - before == read
    assert (code, err.count("tokens/s"), err.count("error: 400"), "context" in err) == (1, 3, 1, True)
