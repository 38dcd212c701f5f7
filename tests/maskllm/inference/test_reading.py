import json
from functools import cache

import pytest

from maskllm.inference.checks import is_answer
from maskllm.inference.prompts import asked
from maskllm.inference.reading import ReplyReader, read_text
from maskllm.inference.replies import Prompt, ToolCall
from support.templates import ANSWER, ARGUMENTS, FAMILIES, QUESTION, THOUGHT, TOOLS, Family, template_of

CALL = ToolCall("tide", ARGUMENTS)
CALLING = [name for name, family in FAMILIES.items() if family.calls]
THINKING = [name for name, family in FAMILIES.items() if THOUGHT in family.answers]


@cache
def opened(family, role="assistant"):
    tokenizer = family.tokenizer()
    return tokenizer, ReplyReader(tokenizer, [], role)


def read(family, text, question=QUESTION, role="assistant"):
    tokenizer, reader = opened(family, role)
    prompt = asked(Prompt(content=question, tools=TOOLS), tokenizer, chat=True)
    return reader(prompt, tokenizer(text).input_ids)


@pytest.mark.parametrize("name", FAMILIES)
def test_an_answer_is_read_without_its_reasoning_and_ends_with_its_turn(name):
    family = FAMILIES[name]
    reply = read(family, family.answers + "And more.", "What does <think> mean, or [THINK]?")
    assert (reply.text.strip(), reply.reasoning) == (ANSWER, THOUGHT * (name in THINKING))
    assert reply.stopped and not reply.calls and not reply.unreadable
    assert opened(family)[0].decode([*reply.ids, *reply.ending]) == family.answers


@pytest.mark.parametrize("name", CALLING)
def test_a_call_is_read_and_one_that_is_cut_off_is_unreadable(name):
    family = FAMILIES[name]
    reply = read(family, family.calls + "And more.")
    assert (reply.calls, reply.text, reply.stopped) == ((CALL,), "", True)
    cut = read(family, family.calls.partition("day")[0])
    assert cut.unreadable and not cut.calls and not is_answer(cut, cut.text)


@pytest.mark.parametrize("name", [name for name in CALLING if name not in ("llama3", "gpt-oss", "granite3")])
def test_several_calls_are_read_as_the_template_writes_them(name):
    tokenizer = opened(family := FAMILIES[name])[0]
    calls = (CALL, ToolCall("tide", {"port": "St Malo (north), {old}"}))
    dump = json.dumps if name == "deepseek-r1" else dict
    listed = [
        {"id": "abcdefghi", "function": {"name": x.name, "arguments": dump(x.arguments)}} for x in calls
    ]
    chat = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "", "tool_calls": listed}]
    before = tokenizer.apply_chat_template(chat[:1], tokenize=False, add_generation_prompt=True)
    text = tokenizer.apply_chat_template(chat, tokenize=False)
    text = "</think>" + text[len(before) - 8 :] if name == "deepseek-r1" else text[len(before) :]
    assert read(family, text + "</s>").calls == calls


@pytest.mark.parametrize("name", THINKING)
def test_what_is_drafted_in_unfinished_reasoning_is_no_answer(name):
    family = FAMILIES[name]
    draft = f'{ANSWER} Or {{"name": "tide", "arguments": {{"port": "Dover", "day": 3}}}}'
    reply = read(family, family.answers.partition(THOUGHT)[0] + draft)
    assert (reply.text, reply.calls, reply.reasoning, reply.unreadable) == ("", (), draft, True)
    assert not is_answer(reply, "") and not is_answer(reply, "", [CALL])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_question_ends_where_the_users_turn_does(name):
    tokenizer = opened(family := FAMILIES[name])[0]
    chat = tokenizer.decode(asked(Prompt(content=QUESTION), tokenizer, chat=True).ids) + family.answers
    assert read(family, chat[chat.index(QUESTION) :], role="user").text.strip() == QUESTION


def test_a_call_in_another_familys_form_is_no_call_and_a_malformed_one_is_unreadable():
    qwen = FAMILIES["qwen3"]
    assert not read(qwen, FAMILIES["llama3"].calls.replace("<|eot_id|>", "<|im_end|>")).calls
    for broken in (
        '{"name": "tide"',
        '{"name": ["tide"], "arguments": {}}',
        '{"name": "a", "arguments": 3}',
        "[" * 5000,
    ):
        assert read(qwen, f"<tool_call>{broken}</tool_call><|im_end|>").unreadable


def test_an_unknown_familys_marks_are_taken_from_its_template():
    turn = "<bot>{% if m.thinking %}<muse>{{ m.thinking }}<done>{% endif %}@TEXT@CALLS<over>"
    parts = "<you>@TEXT", turn, "<bot>"
    family = Family(
        template_of(*parts, "<do>{{ f.name }} with {{ f.arguments | tojson }};"), "<muse> <done> <over>", ""
    )
    reply = read(family, '<muse>Hm.<done>Wait.<do>tide with {"port": "Dover", "day": 3};<over>')
    assert (reply.reasoning, reply.text, reply.calls) == ("Hm.", "Wait.", (CALL,))
    no_json = Family(template_of(*parts, "<do>{{ f.name }} {{ f.arguments.values() | join }}"), "<over>", "")
    assert read(no_json, "<do>tide Dover<over>").unreadable


def test_a_response_template_that_the_model_ships_decides():
    tokenizer = FAMILIES["qwen3"].tokenizer()
    fields = {"thinking": {"open": "Musing:", "close": "Reply:"}, "content": {}}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    prompt = asked(Prompt(content="Musing: on tides"), tokenizer, chat=True)
    reply = ReplyReader(tokenizer, [])(
        prompt, tokenizer(f"Musing: {THOUGHT} Reply: {ANSWER}<|im_end|>").input_ids
    )
    assert (reply.reasoning, reply.text) == (THOUGHT, ANSWER)


@pytest.mark.parametrize(
    "text", [f"<think>{THOUGHT}</think> {ANSWER}", f"{THOUGHT}\n</think>\n{ANSWER}", ANSWER]
)
def test_a_logged_answer_is_read_without_its_reasoning(text):
    assert read_text(text).text == ANSWER


def test_the_arguments_of_a_call_in_python_are_read_by_value():
    source = "port='a, b)', open=True, late=false, ship=None, days=[[1], [-2]], at={'a': {'b': 1}}"
    wanted = {"port": "a, b)", "open": True, "late": False, "ship": None}
    wanted |= {"days": [[1], [-2]], "at": {"a": {"b": 1}}}
    assert read(FAMILIES["llama4"], f"[tide({source}), tide()]<|eot_id|>").calls == (
        ("tide", wanted),
        ("tide", {}),
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama4", '[tide(port="Dover"<|eot_id|>'),
        ("llama4", '[tide("Dover")]<|eot_id|>'),
        ("llama4", "[tide(port=Dover)]<|eot_id|>"),
        ("llama4", "[tide(port=open('a'))]<|eot_id|>"),
        ("qwen3", f"{ANSWER}<think>Or is it"),
        ("mistral", f"[THINK]a[/THINK]{ANSWER}[THINK]Or is it"),
    ],
)
def test_a_broken_call_and_reasoning_that_is_left_open_are_unreadable(name, text):
    reply = read(FAMILIES[name], text)
    assert reply.unreadable and not reply.calls and not is_answer(reply, ANSWER)
