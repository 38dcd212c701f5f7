import numpy as np
import pytest
import tokenizers
import transformers

from maskllm.data import IGNORED, Document, Encoder, open_samples
from maskllm.data.text import plain_text
from maskllm.data.tokens.store import Store
from maskllm.errors import UserError
from support.data import CHATML, everything, jsonl, options, write_store
from support.models import english, tiny_tokenizer

BOS, EOS = 1, 2


def variant(adds=None, **tokens):
    backend = tokenizers.Tokenizer.from_str(tiny_tokenizer().backend_tokenizer.to_str())
    if adds:
        specials = [("<s>", BOS), ("</s>", EOS)]
        backend.post_processor = tokenizers.processors.TemplateProcessing(adds, special_tokens=specials)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **tokens)


@pytest.mark.parametrize(
    ("settings", "opening", "closing", "rule"),
    [
        ({"adds": "<s> $A", "bos_token": "<s>", "eos_token": "</s>"}, [BOS], [EOS], "once per document"),
        ({"adds": "<s> $A </s>", "bos_token": "<s>", "eos_token": "</s>"}, [BOS], [EOS], "once per document"),
        ({"adds": "<s> $A", "bos_token": "<s>", "eos_token": "<s>"}, [BOS], [], "once per document"),
        ({"bos_token": "<s>", "eos_token": "</s>"}, [], [EOS], "never"),
        ({"eos_token": "</s>"}, [], [EOS], "never"),
    ],
    ids=["adds BOS", "adds both", "one token is both", "has BOS", "has none"],
)
def test_bos_follows_its_rule_and_is_never_doubled_or_scored(tmp_path, settings, opening, closing, rule):
    tokenizer = variant(**settings)
    words = tokenizer("some words", add_special_tokens=False).input_ids
    marked = "<s>" * len(opening) + "some words" + tokenizer.eos_token
    expected = [*opening, *words, *closing] * 3
    path = jsonl(tmp_path / "a.jsonl", ["some words", marked, "some words"])
    samples = open_samples(options(path), tokenizer, len(expected))
    batch = everything(samples)
    assert batch.input_ids.tolist() == [expected]
    assert batch.labels.tolist() == [[IGNORED if token == BOS else token for token in expected]]
    assert samples.traits.bos == rule


def marks_the_start():
    """As Llama 2's does, it puts a space before any text."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, special_tokens=["</s>"], show_progress=False)
    backend.train_from_iterator([english()[:30_000]], trainer)
    backend.pre_tokenizer = None
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    backend.normalizer = tokenizers.normalizers.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@pytest.mark.parametrize("make", [tiny_tokenizer, marks_the_start])
def test_a_text_read_in_pieces_has_the_tokens_of_the_whole(tmp_path, monkeypatch, make):
    monkeypatch.setattr(plain_text, "PIECE", 700)
    tokenizer, text = make(), english()[:30_000].rstrip()
    (tmp_path / "a.txt").write_text(text + "\n\n")
    corpus = Store(str(write_store(tmp_path / "out", options(tmp_path / "a.txt"), tokenizer))).corpus()
    assert corpus.tokens[:].tolist() == [*tokenizer(text).input_ids, tokenizer.eos_token_id]
    assert len(corpus.ends) == 1


@pytest.mark.parametrize("make", [tiny_tokenizer, marks_the_start])
@pytest.mark.parametrize(
    ("prompt", "target"), [("Answer:\n", "the program"), ("Answer:", " the"), ("a ", "b")]
)
def test_nothing_is_put_between_a_prompt_and_its_target(make, prompt, target):
    tokenizer = make()
    ids, labels = Encoder(tokenizer).labelled(Document(target, prompt=prompt))
    spelt = "".join(tokenizer.convert_ids_to_tokens(ids[:-1]))
    assert spelt == "".join(tokenizer.tokenize(prompt + target))
    scored = tokenizer.decode([label for label in labels[:-1] if label != IGNORED])
    assert scored.replace("▁", "").replace(" ", "") == target.replace(" ", "")


def test_truncation_left_in_a_tokenizer_does_not_cut_documents():
    tokenizer = tiny_tokenizer()
    whole = tokenizer(english()[:500]).input_ids
    tokenizer("set as a side effect", truncation=True, max_length=4, padding="max_length")
    assert Encoder(tokenizer).labelled(Document(english()[:500]))[0] == [*whole, EOS]


def test_a_tokenizer_written_in_python():
    tokenizer = transformers.ByT5Tokenizer()
    assert Encoder(tokenizer).labelled(Document("Some bytes"))[0] == tokenizer("Some bytes").input_ids


def scored_text(template, *turns):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
    ids, labels = Encoder(tokenizer, chat=True).labelled(Document("", messages=messages))
    assert ids == tokenizer.apply_chat_template(messages)["input_ids"]
    return tokenizer.decode([label for label in labels if label != IGNORED])


def test_only_the_answers_of_a_chat_and_their_ends_are_scored():
    assert scored_text(CHATML, "Say assistant", " assistant ", "Again?", "No.") == "assistant</s>No.</s>"


def test_a_template_that_rewrites_earlier_turns():
    forgetful = CHATML.replace("m.content", "(m.content if loop.last else m.content.split('</think>')[-1])")
    turns = ("Yes?", "<think>hm</think>Yes", "So?", "<think>ah</think>So")
    assert scored_text(forgetful, *turns) == "Yes</s><think>ah</think>So</s>"


def test_a_real_chat_template():
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day."}] * 2
    ids, labels = Encoder(tokenizer, chat=True).labelled(Document("", messages=messages))
    assert ids == tokenizer.apply_chat_template(messages)["input_ids"]
    assert tokenizer.decode(np.array(labels)[np.array(labels) != IGNORED]) == "Good day.<|im_end|>" * 2


def test_chats_need_a_template_that_takes_them(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [{"instruction": "Q", "output": "A"}])
    tokenizer = tiny_tokenizer()
    with pytest.raises(UserError, match="no chat template"):
        open_samples(options(path), tokenizer, 16)
    tokenizer.chat_template = "{{ raise_exception('roles must alternate') }}"
    with pytest.raises(UserError, match=r"a.jsonl, line 1: .*roles must alternate"):
        open_samples(options(path), tokenizer, 16)
