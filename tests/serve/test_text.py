import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from maskllm.evaluation.tokens import encode
from serve.text import Decoder, StopFilter, Vocabulary
from support.models import tiny_tokenizer


def sentencepiece_like():
    """As Llama-2's: a BOS, a space put before the text, and single bytes for what the vocabulary lacks."""
    names = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "▁b", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE(
        {name: id for id, name in enumerate(names)}, [("▁", "a"), ("▁", "b")], byte_fallback=True
    )
    tokenizer, steps = tokenizers.Tokenizer(model), tokenizers.decoders
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", left=1)]
    )
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def written_in_python():
    return transformers.ByT5Tokenizer()


@pytest.fixture(scope="module", params=[tiny_tokenizer, sentencepiece_like, written_in_python])
def vocabulary(request):
    return Vocabulary(request.param())


TEXT = st.text("ab é☕語🙂\n.", max_size=30)


@given(TEXT, TEXT)
def test_tokens_one_by_one_give_back_the_text(vocabulary, prompt, rest):
    prompt, rest = f"a{prompt}", f"\n{rest}"
    before, ids = encode(vocabulary.tokenizer, prompt), encode(vocabulary.tokenizer, prompt + rest)
    assert "".join(vocabulary.pieces(ids)) == prompt + rest
    if ids[: len(before)] == before:
        decoder = Decoder(vocabulary, before)
        assert "".join(map(decoder.add, ids[len(before) :])) == rest


def test_a_reply_and_a_label_keep_their_leading_space(vocabulary):
    before, ids = encode(vocabulary.tokenizer, "b"), encode(vocabulary.tokenizer, "b a")
    assert "".join(map(Decoder(vocabulary, before).add, ids[len(before) :])) == " a"
    assert "".join(map(vocabulary.label, ids[len(before) :])) == " a"


@pytest.mark.parametrize("count", [1, 100])
def test_invalid_bytes_spoil_no_other_text_and_hold_no_stream_back(count):
    vocabulary = Vocabulary(sentencepiece_like())
    names = ["<0xC3>", "<0xA9>", *["<0xFF>"] * count, "▁a", "▁b"]
    pieces = vocabulary.pieces(vocabulary.tokenizer.convert_tokens_to_ids(names))
    assert "".join(pieces) == "é" + "\ufffd" * count + " a b"
    assert max(map(len, pieces)) <= 32


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_a_stop_string_is_found_however_the_text_is_cut(pieces, stops):
    text, stop_filter, passed = "".join(pieces), StopFilter(stops), ""
    for piece in pieces:
        passed += "" if stop_filter.stopped else stop_filter.add(piece)
    cuts = (end - len(s) for end in range(len(text) + 1) for s in stops if text[:end].endswith(s))
    assert passed + stop_filter.held == text[: next(cuts, None)]
