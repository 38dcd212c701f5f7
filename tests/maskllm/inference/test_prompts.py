import json

import pytest
import torch

from maskllm.config.common import ModelOptions
from maskllm.config.generate import GenerationOptions
from maskllm.errors import UserError
from maskllm.inference.prompts import asked, load_prompts, with_ids
from maskllm.inference.replies import Prompt
from support.cli import run_cli, run_json
from support.models import save_tiny_model, tiny_model, tiny_tokenizer
from support.templates import FAMILIES

SHARP = {"initializer_range": 0.3}
TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder, tokenizer = save_tiny_model(tmp_path_factory.mktemp("chat"), **SHARP), tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def stock_reply(text):
    tokenizer = tiny_tokenizer()
    ids = torch.tensor([tokenizer(text).input_ids])
    output = tiny_model(**SHARP).generate(ids, max_new_tokens=6, do_sample=False)
    return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


def turn(role, content):
    return {"role": role, "content": content}


def test_every_kind_of_record_is_asked_in_the_chat_template(chat_model, tmp_path):
    asked = {
        "one": "user: one</s>assistant: ",
        "two": "[weather]user: two</s>assistant: ",
        "three": "user: a</s>assistant: b</s>user: three</s>assistant: ",
        "four": "user: four</s>assistant: ",
    }
    replies = {prompt: stock_reply(text) for prompt, text in asked.items()}
    history = [turn("user", "a"), turn("assistant", "b"), turn("user", "three")]
    records = [
        {"prompt": "one"},
        {"messages": [turn("user", "two")], "tools": TOOLS},
        {"messages": [*history, turn("assistant", replies["three"])]},
        {"prompt": "four", "completion": "something else"},
        {"prompt": "beyond --max-prompts"},
    ]
    (path := tmp_path / "prompts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    command = ("eval", "--model", chat_model, "--prompts", path, "--reply-tokens", 6, "--max-prompts", 4)
    found = run_json(*command)
    assert {pair["prompt"]: pair["reply"] for pair in found["results"][0]["replies"]} == replies
    assert (found["exact_match"], found["stop_rate"], found["reply_length"]) == (0.5, 0, 6)

    gate = ("--threshold", "exact_match=0.6", "reply_length=5", "length_ratio=1", "loop_rate=0", "kl=0")
    code, out, _ = run_cli(*command, "--reference", chat_model, *gate)
    assert code == 1
    assert [line.split(": ")[1] for line in out.splitlines() if line.startswith("FAILED")] == [
        "exact_match 0.5 is below 0.6.",
        "reply_length 6 is above 5.",
    ]
    code, _, err = run_cli(*command, "--reference", chat_model, "--threshold", "valid_json=0.9")
    assert code == 2 and "No reply of --reference is JSON" in err


def test_a_huge_prompt_is_refused_from_its_start(chat_model, monkeypatch):
    kind, sizes = type(tiny_tokenizer()), []
    real = kind.__call__
    monkeypatch.setattr(
        kind, "__call__", lambda self, text, **x: sizes.append(len(text)) or real(self, text, **x)
    )
    with pytest.raises(UserError, match="Prompt 2 leaves no room"):
        with_ids(
            [Prompt(content="one"), Prompt(content="word " * 700_000)], ModelOptions(model=str(chat_model))
        )
    assert 0 < max(sizes) < 10_000


def test_earlier_calls_reach_a_template_that_wants_their_arguments_as_text():
    tokenizer = FAMILIES["deepseek-r1"].tokenizer()
    call = {"function": {"name": "tide", "arguments": {"port": "Dover"}}}
    turns = [turn("user", "a"), turn("assistant", "") | {"tool_calls": [call]}, turn("tool", "noon")]
    assert '{"port": "Dover"}' in tokenizer.decode(asked(Prompt(content=turns), tokenizer, chat=True).ids)


@pytest.mark.parametrize(("name", "is_call"), [("llama3", True), ("qwen3", False)])
def test_a_logged_answer_is_read_as_the_models_own_reply_would_be(name, is_call, tmp_path):
    FAMILIES[name].tokenizer().save_pretrained(
        save_tiny_model(tmp_path, vocab_size=520, eos_token_id=[513, 514])
    )
    answer = '{"name": "tide", "parameters": {}}'
    (path := tmp_path / "log.jsonl").write_text(json.dumps({"prompt": "a", "completion": answer}))
    options = GenerationOptions(model=str(tmp_path), prompts=path)
    (prompt,) = with_ids(load_prompts(options), options)
    assert (prompt.answer, prompt.calls) == (("", (("tide", {}),)) if is_call else (answer, ()))


def test_a_text_file_has_a_prompt_on_each_line_however_it_was_saved(chat_model, tmp_path):
    (path := tmp_path / "prompts.txt").write_bytes("\ufeffone\r\n\r\ntwo\r\n".encode())
    found = run_json("eval", "--model", chat_model, "--prompts", path, "--reply-tokens", 1)
    assert sorted(pair["prompt"] for pair in found["results"][0]["replies"]) == ["one", "two"]
