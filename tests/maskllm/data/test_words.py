import gzip
import json
from functools import cache

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, normalizers
from tokenizers import pre_tokenizers as pre
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN

from maskllm.data.tokens.word_cache import WordTokenizer, splits_at_gaps

BITS = [
    " ",
    " ",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "\xa0",
    "\x1c",
    "\x85",
    "\u2003",
    "\u0301",
    "'s",
    "'",
    ".",
    "!?",
]
BITS += ["a", "the", "Word", "1", "234", "é", "語", "🙂", "\u0120", "<s>", "<mask>"]
BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)
KINDS = {
    "gpt2": pre.ByteLevel(add_prefix_space=False),
    "smollm": pre.Sequence([pre.Digits(individual_digits=True), pre.ByteLevel(add_prefix_space=False)]),
    "qwen": pre.Sequence([pre.Split(Regex(QWEN), "isolated"), BYTES]),
    "llama3": pre.Sequence([pre.Split(Regex(QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")), "isolated"), BYTES]),
}


@cache
def trained(kind):
    """Trained with no splitting at all, so that its merges would reach across any cut that is wrong."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = BYTES
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=2000, initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator([a + b for a in BITS for b in BITS], trainer)
    backend.pre_tokenizer = KINDS[kind]
    if kind == "qwen":
        backend.normalizer = normalizers.NFC()
    backend.add_special_tokens(["<s>", AddedToken("<mask>", lstrip=True)])
    return backend, WordTokenizer(backend)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=150)
@given(st.lists(st.lists(st.sampled_from(BITS), max_size=25).map("".join), max_size=4))
def test_words_give_the_ids_of_the_whole_text(kind, texts):
    backend, by_words = trained(kind)
    assert splits_at_gaps(backend.to_str())
    assert by_words.encode(texts) == [backend.encode(text).ids for text in texts]


@pytest.mark.parametrize(
    "change",
    [
        lambda backend: setattr(backend, "pre_tokenizer", BYTES),
        lambda backend: setattr(backend, "pre_tokenizer", pre.Metaspace()),
        lambda backend: setattr(backend, "pre_tokenizer", pre.ByteLevel(add_prefix_space=True)),
        lambda backend: setattr(backend, "normalizer", normalizers.Strip()),
        lambda backend: backend.add_tokens(["two words"]),
        lambda backend: backend.add_tokens([AddedToken("<end>", rstrip=True)]),
    ],
)
def test_any_other_tokenizer_gets_whole_texts(change):
    backend = tokenizers.Tokenizer.from_str(trained("gpt2")[0].to_str())
    change(backend)
    assert not splits_at_gaps(backend.to_str())


def test_real_text_with_a_real_tokenizer(shared):
    backend = transformers.AutoTokenizer.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct"
    ).backend_tokenizer
    with gzip.open(shared / "data" / "c4-validation.jsonl.gz", "rt", encoding="utf-8") as file:
        texts = [json.loads(line)["text"] for line in file]
    assert splits_at_gaps(backend.to_str())
    assert WordTokenizer(backend).encode(texts) == [encoding.ids for encoding in backend.encode_batch(texts)]
