import pytest

from maskllm.data import holds_only_prompts, open_splits, windows_needed
from maskllm.errors import UserError
from support.data import CHATML, jsonl, options, write_store
from support.models import english, tiny_tokenizer

ASK, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = CHATML
    return tokenizer


def chat(number, characters):
    return [ASK | {"content": f"{number} {english()[:characters]}"}, ANSWER]


@pytest.mark.parametrize(
    ("records", "settings", "is_log"),
    [
        ([{"prompt": "Q"}, {"system": "S", "question": "R", "answer": ""}], {}, True),
        ([{"messages": [ASK, ANSWER, ASK]}, {"messages": [ASK]}], {}, True),
        ([{"Frage": "Q"}], {"prompt_field": "Frage"}, True),
        ([{"Frage": "Q"}], {"text_field": "Frage"}, False),
        ([{"prompt": "Q"}, {"prompt": "Q", "completion": "A"}], {}, False),
        ([{"messages": [ASK, ANSWER]}], {}, False),
        ([{"text": "Q"}], {}, False),
        ([{"url": "Q"}], {}, False),
    ],
)
def test_a_log_of_requests_is_recognised(tmp_path, records, settings, is_log):
    assert holds_only_prompts(options(jsonl(tmp_path / "a.jsonl", records), **settings)) == is_log


def test_plain_text_is_no_log_and_needs_no_window(tmp_path, text_file, tokenizer):
    for data in map(options, (text_file, write_store(tmp_path / "store", options(text_file), tokenizer))):
        assert not holds_only_prompts(data) and windows_needed(data, tokenizer) == [0]


def test_the_window_holds_the_long_chats_at_the_end_of_a_log_but_not_one_huge_one(tmp_path, tokenizer):
    chats = [chat(n, size) for n, size in enumerate([20] * 140 + [30_000] + [6000] * 9)]
    length = len(tokenizer.apply_chat_template(chats[-1])["input_ids"])
    data = options(jsonl(tmp_path / "a.jsonl", chats))
    (window,) = windows_needed(data, tokenizer)
    assert 2048 < length <= window < length + 256
    assert windows_needed(options(write_store(tmp_path / "store", data, tokenizer)), tokenizer) == [window]
    log = options(jsonl(tmp_path / "b.jsonl", [turns[:1] for turns in chats]))
    assert windows_needed(log, tokenizer, reply_tokens=512) == [window + 512]

    overflow = open_splits(data, tokenizer, window).overflow()
    overflow.require_few_lost()
    assert overflow.note.startswith("1 of 150 examples") and overflow.lost == 1
    with pytest.raises(UserError, match=r"10 of 150 examples .* 10 of them lose.*larger --seq-len"):
        open_splits(data, tokenizer, 2048).overflow().require_few_lost()


def test_an_answer_that_loses_only_its_end_is_counted_and_is_no_error(tmp_path, tokenizer):
    pairs = [{"prompt": f"{n}:", "completion": english()[:400]} for n in range(6)]
    data = options(jsonl(tmp_path / "a.jsonl", pairs))
    overflow = open_splits(data, tokenizer, 16).overflow()
    assert (overflow.examples, overflow.cut, overflow.lost) == (6, 6, 0)
    assert open_splits(data, tokenizer, 1024).overflow().note == ""
