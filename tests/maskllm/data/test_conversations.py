"""What is held out of chats and pairs, checked on their text."""

import random
import re
from collections import Counter

import pytest

from maskllm.data import IGNORED, open_splits
from maskllm.data.samples import conversations
from maskllm.data.samples.examples import LearnedPrompts
from maskllm.errors import UserError
from maskllm.io.storage import Location
from support.data import CHATML, everything, jsonl, options, write_store
from support.models import stored_tokenizer, tiny_tokenizer

# As Qwen3's does with thinking off, it opens only the last answer with an empty block.
THINKING = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ '[ ]' if loop.last and m.role == 'assistant' }}"
    "{{ m.content }}</s>\n{% endfor %}{% if add_generation_prompt %}<s>assistant\n[ ]{% endif %}"
)


def chat_tokenizer(template=CHATML):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def pairs(numbers):
    return [{"prompt": f"Request {n}:", "completion": f" label {n * 4 // len(numbers)}"} for n in numbers]


def texts(splits, split, tokenizer):
    return [
        tokenizer.decode([max(token, ~token) for token in own.corpus.tokens[span.start : span.stop].tolist()])
        for own in splits.stretches[split]
        for span in own.spans()
    ]


@pytest.mark.parametrize(
    ("count", "settings", "sizes"),
    [
        (12_000, {}, (8138, 772, 3090)),
        (1200, {}, (700, 100, 400)),
        (1200, {"test_examples": 100}, (1040, 60, 100)),
        (1200, {"split": "80,5,15"}, (960, 60, 180)),
        (3, {}, (1, 1, 1)),
    ],
)
def test_a_decision_gets_what_it_needs_and_learning_keeps_most(tmp_path, tokenizer, count, settings, sizes):
    splits = open_splits(options(jsonl(tmp_path / "a.jsonl", pairs(range(count))), **settings), tokenizer, 64)
    assert tuple(len(own.spans()) for (own,) in splits.stretches.values()) == sizes
    assert len(splits.examples("test")) == sizes[2]


def test_a_log_sorted_by_label_gives_a_fair_test_and_the_same_one_in_any_order(tmp_path, tokenizer):
    records = pairs(range(1200))
    ordered, shuffled = (
        open_splits(options(jsonl(tmp_path / "a.jsonl", log)), tokenizer, 64)
        for log in (records, random.Random(0).sample(records, 1200))
    )
    assert ordered.examples("test") == shuffled.examples("test")
    # Of the first 200, 50 are expected for each label, with a standard deviation under 6.
    labels = Counter(tokenizer.decode(example.answer) for example in ordered.examples("test")[:200])
    assert len(labels) == 4 and all(32 <= count <= 68 for count in labels.values())
    batch = everything(ordered.test)
    scored = tokenizer.decode(batch.labels[batch.labels != IGNORED]).split("</s>")[:-1]
    assert sorted(scored) == sorted(tokenizer.decode(each.answer[:-1]) for each in ordered.examples("test"))


@pytest.mark.parametrize(
    ("template", "earlier", "preamble", "logged"),
    [
        (CHATML, {}, 0, (1, 2, 3)),
        (CHATML, {}, 0, (1, 1, 1)),
        (CHATML, {"weight": 0}, 0, (1, 2, 3)),
        (THINKING, {}, 0, (1, 2, 3)),
        (CHATML, {}, 2, (1, 2, 3)),
        (CHATML, {}, 0, (2, 2, 2)),
    ],
    ids=["growing", "duplicates", "unscored history", "rewritten history", "worked examples", "branches"],
)
def test_a_conversation_stays_on_one_side(tmp_path, monkeypatch, template, earlier, preamble, logged):
    monkeypatch.setattr(conversations, "_BLOCK", 1000)

    def record(customer, turns, copy):
        questions = ["Example?"] * preamble + [f"I am #{customer}#.", "And then?", "Why?"][:turns]
        answer = {"role": "assistant", "content": f"Yes {copy * (len(set(logged)) == 1)}."} | earlier
        messages = [turn for text in questions for turn in ({"role": "user", "content": text}, answer)]
        return {"messages": [*messages[:-1], answer | {"weight": 1}]}

    log = [record(customer, turns, copy) for copy, turns in enumerate(logged) for customer in range(60)]
    tokenizer = chat_tokenizer(template)
    splits = open_splits(options(jsonl(tmp_path / "a.jsonl", log)), tokenizer, 256)
    sides = [Counter(text.split("#")[1] for text in texts(splits, s, tokenizer)) for s in splits.stretches]
    assert [len(side) for side in sides] == [35, 5, 20] and all({*side.values()} == {3} for side in sides)
    held_out = splits.examples("test")
    assert len(held_out) == (20 if logged == (1, 1, 1) else 60)
    assert len({example.conversation for example in held_out}) == 20


def test_a_prompt_that_fills_the_log_is_learned_and_never_tested(tmp_path, tokenizer):
    for spam in range(6):
        log = pairs(range(30)) + [{"prompt": f"Ping {spam}:", "completion": " pong"}] * 300
        splits = open_splits(options(jsonl(tmp_path / "a.jsonl", log)), tokenizer, 64)
        assert sum("Ping" in text for text in texts(splits, "train", tokenizer)) == 300
    assert not open_splits(options(jsonl(tmp_path / "a.jsonl", log[30:])), tokenizer, 64).examples("test")


def test_learned_prompts_are_known_and_never_given_to_judge(tmp_path):
    def chats(name, numbers):
        return str(jsonl(tmp_path / name, [{"instruction": f"Q{n}", "output": f"A{n}"} for n in numbers]))

    def asked(n):
        turns = [{"role": "user", "content": f"Q{n}"}]
        return tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]

    tokenizer, test = chat_tokenizer(), chats("test.jsonl", [8, 9, 10, 10])
    given = options(chats("a.jsonl", range(10)), validation_data=chats("b.jsonl", [20]), test_data=test)
    splits = open_splits(given, tokenizer, 64)
    ((prompt, answer, source, _),) = splits.examples("test")
    assert (prompt, tokenizer.decode(answer), source) == (asked(10), "A10</s>", test)
    splits.learned().save(file := Location(tmp_path / "learned"))
    assert [n for n in range(30) if asked(n) in LearnedPrompts.load(file)] == [*range(10), 20]
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(UserError, match="is damaged"):
        LearnedPrompts.load(file)


def test_stored_runs_keep_their_splits(tmp_path):
    tokenizer = stored_tokenizer()
    store = write_store(tmp_path / "store", options(jsonl(tmp_path / "a.jsonl", pairs(range(40)))), tokenizer)

    def tested(**settings):
        found = texts(open_splits(options(store, **settings), tokenizer, 64), "test", tokenizer)
        return list(map(int, re.findall(r"(\d+):", "".join(found))))

    assert tested(test_examples=0) == [38, 39]
    assert tested(test_examples=5) == [1, 10, 12, 26, 33]  # a change here would move the split of stored runs
