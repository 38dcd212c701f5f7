"""One chat gives one row of tokens, whatever its dialect and container."""

import json

import datasets
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maskllm.data import IGNORED, Encoder, open_samples, read_documents
from maskllm.errors import UserError
from support.data import CHATML, everything, jsonl, options
from support.models import tiny_tokenizer

# As Qwen3's does, it skips unknown roles, and gives only the last turn a reasoning block.
TEMPLATE = (
    "{% if tools %}<s>tools\n{{ tools | tojson }}</s>\n{% endif %}"
    "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}<s>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}[{{ m.reasoning_content }}]{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}call {{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
    "</s>\n{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
ASK, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "tide", "arguments": {"port": "Brest"}}}]}


@pytest.fixture(scope="module")
def tokenizer():
    return with_template(TEMPLATE)


def with_template(template):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


words = st.text("ab é'\"\\\n,{語", max_size=8).map(lambda text: f"w{text}.")
names = st.sampled_from(["tide", "rain", "wind"])
calls = st.tuples(names, st.dictionaries(st.sampled_from(["port", "day"]), words, min_size=1), words)
exchanges = st.tuples(words, st.lists(calls, max_size=2), words)  # a question, calls with results, an answer
chats = st.tuples(st.none() | words, st.lists(exchanges, min_size=1, max_size=2))


def function(name):
    return {"name": name, "description": "Looks it up", "parameters": {"type": "object", "properties": {}}}


def functions_of(chat):
    return [function(name) for name in sorted({call[0] for _, calls, _ in chat[1] for call in calls})]


def openai(chat, arguments=json.dumps):
    turns = [{"role": "system", "content": chat[0]}] if chat[0] else []
    for question, calls, answer in chat[1]:
        turns.append({"role": "user", "content": question})
        made = [
            {"id": f"c{n}", "type": "function", "function": {"name": name, "arguments": arguments(given)}}
            for n, (name, given, _) in enumerate(calls)
        ]
        turns += [{"role": "assistant", "content": None, "tool_calls": made}] if calls else []
        turns += [{"role": "tool", "tool_call_id": f"c{n}", "content": c[2]} for n, c in enumerate(calls)]
        turns.append({"role": "assistant", "content": answer})
    return {"messages": turns, "tools": [{"type": "function", "function": f} for f in functions_of(chat)]}


def sharegpt(chat):
    turns = []
    for question, calls, answer in chat[1]:
        made = json.dumps([{"name": name, "arguments": given} for name, given, _ in calls])
        turns += [("human", question), *[("function_call", made)] * bool(calls)]
        turns += [*(("observation", call[2]) for call in calls), ("gpt", answer)]
    conversation = [{"from": speaker, "value": value} for speaker, value in turns]
    return {"conversations": conversation, "system": chat[0], "tools": json.dumps(functions_of(chat))}


def in_parts(chat, text, call, result, turn):
    turns = []
    for question, calls, answer in chat[1]:
        turns.append(turn("user", [text(question)]))
        if calls:
            turns.append(turn("assistant", [call(name, given) for name, given, _ in calls]))
            turns += result([made[2] for made in calls])
        turns.append(turn("assistant", [text(answer)]))
    return {"messages": turns, "system": chat[0], "tools": functions_of(chat)}


def llama_factory(chat):
    return in_parts(
        chat,
        lambda text: {"type": "text", "value": text},
        lambda name, given: {"type": "tool_call", "value": json.dumps({"name": name, "arguments": given})},
        lambda results: [{"role": "tool", "content": [{"type": "text", "value": r}]} for r in results],
        lambda role, parts: {"role": role, "content": parts, "loss_weight": float(role == "assistant")},
    )


def anthropic(chat):
    return in_parts(
        chat,
        lambda text: {"type": "text", "text": text},
        lambda name, given: {"type": "tool_use", "id": "c", "name": name, "input": given},
        lambda results: [
            {"role": "user", "content": [{"type": "tool_result", "content": r} for r in results]}
        ],
        lambda role, parts: {"role": role, "content": parts},
    )


def gemini(chat):
    return in_parts(
        chat,
        lambda text: {"text": text},
        lambda name, given: {"functionCall": {"name": name, "args": given}},
        lambda results: [{"role": "user", "parts": [{"functionResponse": {"response": r}} for r in results]}],
        lambda role, parts: {"role": role.replace("assistant", "model"), "parts": parts},
    )


def responses(chat):
    turns = []
    for question, calls, answer in chat[1]:
        turns.append({"role": "user", "content": [{"type": "input_text", "text": question}]})
        turns += [{"type": "function_call", "name": n, "arguments": json.dumps(a)} for n, a, _ in calls]
        turns += [{"type": "function_call_output", "call_id": "c", "output": call[2]} for call in calls]
        turns.append(
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": answer}]}
        )
    tools = [{"type": "function", **each} for each in functions_of(chat)]
    return {"messages": turns, "system": chat[0], "tools": tools}


DIALECTS = [openai, lambda chat: openai(chat, dict), sharegpt, llama_factory, anthropic, gemini, responses]


def containers(folder, records):
    frame = pandas.DataFrame(records)
    yield jsonl(folder / "a.jsonl", records)
    (folder / "b.json").write_text(json.dumps(records, indent=1))
    frame.to_json(folder / "c.json")
    frame.to_csv(folder / "d.csv")
    frame.map(lambda cell: json.dumps(cell) if isinstance(cell, list) else cell).to_csv(
        folder / "e.tsv", sep="\t"
    )
    irregular = {name: datasets.Json() for name in records[0] if isinstance(records[0][name], list)}
    features = datasets.Features({name: irregular.get(name, datasets.Value("string")) for name in records[0]})
    datasets.Dataset.from_list(records, features).to_parquet(folder / "f.parquet")
    yield from (folder / name for name in ("b.json", "c.json", "d.csv", "e.tsv", "f.parquet"))


def expected(tokenizer, chat):
    """What stock transformers renders, and the assistant's words."""
    record = openai(chat, dict)
    turns = [turn | {"content": turn["content"] or ""} for turn in record["messages"]]
    ids = tokenizer.apply_chat_template(turns, tools=record["tools"] or None)["input_ids"]
    said = []
    for _, calls, answer in chat[1]:
        made = "".join(f"call {name} {json.dumps(given, ensure_ascii=False)}" for name, given, _ in calls)
        said += [made, answer] if calls else [answer]
    return ids, "".join(f"{words}</s>" for words in [*said[:-1], f"[]{said[-1]}"])


def read(path, tokenizer, encoder=None):
    encoder = encoder or Encoder(tokenizer, chat=True)
    rows = [encoder.labelled(document) for document in read_documents(options(path))]
    return [(ids, tokenizer.decode([label for label in labels if label != IGNORED])) for ids, labels in rows]


@settings(max_examples=12)
@given(st.lists(chats, min_size=2, max_size=2))
def test_every_dialect_in_every_container_gives_the_same_tokens(tmp_path_factory, tokenizer, chats):
    wanted, encoder = [expected(tokenizer, chat) for chat in chats], Encoder(tokenizer, chat=True)
    for dialect in DIALECTS:
        for path in containers(tmp_path_factory.mktemp("chats"), [dialect(chat) for chat in chats]):
            assert read(path, tokenizer, encoder) == wanted, (dialect, path.name)


def test_what_datasets_and_pandas_make_of_calls_with_different_arguments(tmp_path, tokenizer):
    chats = [
        (None, [("Q", [(name, {key: "Brest"}, "12")], "A")])
        for name, key in [("tide", "port"), ("rain", "day")]
    ]
    records = [
        {"messages": (record := openai(chat, dict))["messages"], "tools": json.dumps(record["tools"])}
        for chat in chats
    ]
    loaded = datasets.Dataset.from_json(
        str(jsonl(tmp_path / "a.jsonl", records)), cache_dir=str(tmp_path / "cache")
    )
    loaded.to_parquet(tmp_path / "json columns.parquet")
    loaded.save_to_disk(tmp_path / "saved")
    pandas.DataFrame(records).to_parquet(tmp_path / "structs.parquet")
    datasets.Dataset.from_list([sharegpt(chat) for chat in chats]).to_csv(tmp_path / "numpy.csv")
    for name in ("json columns.parquet", "saved", "structs.parquet"):
        assert read(tmp_path / name, tokenizer) == [expected(tokenizer, chat) for chat in chats], name
    with pytest.raises(UserError, match="printed by numpy"):
        read(tmp_path / "numpy.csv", tokenizer)


SYSTEM = {"role": "system", "content": "S"}


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ([ASK, ANSWER], [ASK, ANSWER]),
        ({"messages": [ASK, ANSWER], "prompt": "Q"}, [ASK, ANSWER]),
        ({"prompt": [ASK], "completion": [ANSWER]}, [ASK, ANSWER]),
        ({"prompt": str([ASK]), "completion": "A"}, [ASK, ANSWER]),
        (
            {"Chat": '[{"role": "User", "content": [{"text": "Q"}]}, {"from": "gpt", "value": "A"}]'},
            [ASK, ANSWER],
        ),
        ({"instruction": "Q", "input": "", "output": "A", "text": "Q A"}, [ASK, ANSWER]),
        (
            {"instruction": "Q", "output": "A", "system": "S", "history": [["Q", "A"]]},
            [SYSTEM, *[ASK, ANSWER] * 2],
        ),
        ({"messages": [SYSTEM | {"role": "developer"}, ASK, ANSWER], "system": "S"}, [SYSTEM, ASK, ANSWER]),
        (
            {"messages": [{"role": "user", "content": ["Q", "R"]}, ANSWER]},
            [ASK | {"content": "Q\nR"}, ANSWER],
        ),
    ],
)
def test_the_shapes_of_a_record(tmp_path, record, messages):
    (tmp_path / "one.json").write_text(json.dumps(record, indent=1))
    (tmp_path / "two.json").write_text(json.dumps([record, record]))
    found = read_documents(
        options(jsonl(tmp_path / "a.jsonl", [record] * 2), tmp_path / "one.json", tmp_path / "two.json")
    )
    assert [chat.messages for chat in found] == [messages] * 5


def scored(tmp_path, tokenizer, *turns, **fields):
    return read(jsonl(tmp_path / "a.jsonl", [{"messages": turns, **fields}]), tokenizer)[0][1]


@pytest.mark.parametrize("mark", [{"weight": 0}, {"train": False}, {"loss_weight": 0.0}, {"masked": True}])
def test_a_turn_of_weight_zero_is_read_and_not_scored(tmp_path, tokenizer, mark):
    assert scored(tmp_path, tokenizer, ASK, ANSWER | mark, ASK, ANSWER | {"weight": 1}) == "[]A</s>"
    with pytest.raises(UserError, match="nothing is scored"):
        scored(tmp_path, tokenizer, ASK, ANSWER | mark)


def test_reasoning_and_template_switches_reach_the_template(tmp_path, tokenizer):
    for thought in (
        {"reasoning": "hm"},
        {"thinking": "hm"},
        {"content": [{"type": "reasoning", "value": "hm"}, "A"]},
    ):
        assert scored(tmp_path, tokenizer, ASK, ANSWER | thought) == "[hm]A</s>"
    switched = with_template(CHATML.replace("</s>", "{{ ending }}</s>"))
    assert scored(tmp_path, switched, ASK, ANSWER, chat_template_kwargs={"ending": "!"}) == "A!</s>"
    with pytest.raises(UserError, match="may not set chat_template"):
        scored(tmp_path, switched, ASK, ANSWER, chat_template_kwargs={"chat_template": "x"})


@pytest.mark.parametrize(
    ("template", "last"),
    [
        (
            TEMPLATE.replace(
                "</s>\n{% endfor",
                "{{ '<pad>' if loop.last and m.role == 'assistant' else '</s>' }}\n{% endfor",
            ),
            "[]A<pad>",
        ),
        (
            TEMPLATE.replace(
                "{% if add_generation_prompt %}<s>assistant\n",
                "{% if add_generation_prompt %}<s>assistant\n{% else %}<pad>",
            ),
            "[]A</s>\n<pad>",
        ),
        (
            TEMPLATE.replace("{{ c.function.arguments | tojson }}", "{{ '' + c.function.arguments }}"),
            "[]A</s>",
        ),
        (TEMPLATE.replace("{{ m.content }}", "{{ m.content[0].text }}"), "[]A</s>"),
    ],
    ids=["another last end", "an end after all", "arguments as text", "content as parts"],
)
def test_every_answer_is_found_in_templates_of_other_habits(tmp_path, template, last):
    turns = [ASK, CALL | {"content": "So "}, {"role": "tool", "content": {"at": 12}}, ANSWER, ASK, ANSWER]
    assert (
        scored(tmp_path, with_template(template), *turns) == 'So call tide {"port": "Brest"}</s>A</s>' + last
    )


def test_whatever_does_not_reach_the_model_is_named_once(tmp_path, caplog):
    template = CHATML.replace("in messages", "in messages if m.role != 'critic'")
    turns = [
        ASK,
        CALL,
        {"role": "critic", "content": "Q"},
        ANSWER | {"weight": 0.5, "refusal": "no", "thinking": "hm"},
    ]
    record = {"messages": turns, "tools": [function("tide")], "rejected": "B", "id": 7}
    open_samples(options(jsonl(tmp_path / "a.jsonl", [record] * 3)), with_template(template), 200)
    lost = [
        "tool calls",
        "'critic' turns",
        "list of tools",
        "reasoning",
        "weights other",
        "'refusal'",
        "'rejected'",
    ]
    assert [caplog.text.count(what) for what in lost] == [1] * len(lost) == [1] * len(caplog.messages)
    assert all("a.jsonl, line 1" in message for message in caplog.messages)


def test_a_model_without_a_template_reads_the_text_beside_an_instruction(tmp_path, caplog):
    tokenizer, text = tiny_tokenizer(), "Asked, and answered."
    path = jsonl(tmp_path / "a.jsonl", [{"instruction": "Q", "input": "", "output": "A", "text": text}])
    ids = [*tokenizer(text).input_ids, tokenizer.eos_token_id]
    assert everything(open_samples(options(path), tokenizer, len(ids))).labels.tolist() == [ids]
    assert "text field is read instead" in caplog.text


@pytest.mark.parametrize(
    ("turn", "cause"),
    [
        ({"from": "function_call", "value": "tide(Brest)"}, "a tool call needs a name"),
        ({"role": "assistant", "tool_calls": [{"name": "tide", "arguments": "{cut"}]}, "no JSON object"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": "x"}]}, "needs text"),
        ({"content": "who?"}, "needs a role"),
    ],
)
def test_a_turn_that_cannot_be_read_is_refused(tmp_path, tokenizer, turn, cause):
    with pytest.raises(UserError, match=f"line 1: .*{cause}"):
        scored(tmp_path, tokenizer, ASK, turn, ANSWER)


def test_a_system_prompt_beside_a_pair_is_learned_with_or_without_a_template(tmp_path):
    path = jsonl(
        tmp_path / "a.jsonl",
        [{"system": "S", "prompt": "Q", "completion": "A"}, {"prompt": "R", "completion": "B"}],
    )
    chat = "<s>system\nS</s>\n<s>user\nQ</s>\n<s>assistant\nA</s>\n"
    chat += "<s>user\nR</s>\n<s>assistant\nB</s>"
    for template, text in ((CHATML, chat), (None, "S\n\nQA</s>RB</s>")):
        tokenizer = with_template(template)
        batch = everything(open_samples(options(path), tokenizer, 128))
        assert tokenizer.decode(batch.input_ids[0]).startswith(text)
        assert tokenizer.decode(batch.labels[batch.labels != IGNORED]) == "A</s>B</s>"
