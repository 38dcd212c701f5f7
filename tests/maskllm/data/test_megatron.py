import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import transformers

from maskllm.data import IGNORED, describe_store, is_store, open_samples, open_splits
from maskllm.errors import UserError
from support.data import everything, megatron, options

SEQUENCES = [[10, 11, 12], [13, 2], [20, 21, 2], [30, 31, 32, 2]]


def test_a_real_data_set_is_cut_where_megatron_cuts_it(shared, caplog):
    folder = shared / "data" / "megatron"
    prefix = folder / "meg-gpt2-openwebtext_text_document"
    bpe = tokenizers.ByteLevelBPETokenizer(
        str(folder / "gpt2-tiny-vocab.json"), str(folder / "gpt2-tiny-merges.txt")
    )
    backend = tokenizers.Tokenizer.from_str(bpe.to_str())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")
    for name in (prefix, f"{prefix}.idx", f"{prefix}.bin", folder):
        about = describe_store(name)
        assert (about["documents"], about["tokens"]) == (1000, 1_361_845)
    first = open_samples(options(prefix), tokenizer, 10).batch(0, 1).input_ids[0]
    assert tokenizer.decode(first) == "A magazine supplement with an image of Ad"

    tokens = np.fromfile(f"{prefix}.bin", "<u2")
    starts = np.flatnonzero(tokens == 4999) + 1
    splits = open_splits(options(prefix, split="969,30,1"), tokenizer, 128)
    for samples, start in ((splits.validation, starts[968]), (splits.test, starts[998])):
        assert samples.batch(0, 1).input_ids[0].tolist() == tokens[start : start + 128].tolist()
    assert len(splits.train) == starts[968] // 128
    assert "another tokenizer" not in caplog.text


@pytest.mark.parametrize(
    ("dtype", "code"), [("u1", 1), ("<i2", 3), ("<i4", 4), ("<i8", 5), ("<u2", 8), ("<u4", 9)]
)
def test_every_type_and_documents_of_several_sentences(tmp_path, tokenizer, dtype, code):
    prefix = megatron(tmp_path / "set", SEQUENCES, dtype, code, firsts=[0, 2, 3, 4])
    batch = everything(open_samples(options(prefix, document_ends="isolate"), tokenizer, 12))
    assert batch.input_ids[0].tolist() == [token for sequence in SEQUENCES for token in sequence]
    assert batch.position_ids[0].tolist() == [0, 1, 2, 3, 4, 0, 1, 2, 0, 1, 2, 3]


def test_a_blend_string_and_a_split_with_no_test_share(tmp_path, tokenizer):
    first, second = (megatron(tmp_path / f"set {n}", [[n] * 8] * 100) for n in (10, 20))
    splits = open_splits(options(f"3 '{first}' 1 '{second}'", split="98,2,0"), tokenizer, 8)
    assert splits.train.batch(0, 400).input_ids[:, 0].tolist().count(10) == 300
    assert len(splits.train) == 196 and len(splits.validation) == len(splits.test) == 2
    with pytest.raises(UserError, match=r"leaves 0 tokens .* test split"):
        open_splits(options(first, split="969,30,1"), tokenizer, 8)


def test_globs_name_each_data_set_once(tmp_path, tokenizer):
    files = [f"{megatron(tmp_path / name, SEQUENCES)}.{end}" for name in "ab" for end in ("bin", "idx")]
    for words in (files, [tmp_path / "*.bin"], [tmp_path]):
        assert len(open_samples(options(*words), tokenizer, 12)) == 2


def test_inputs_and_targets_become_examples(tmp_path, tokenizer):
    megatron(tmp_path / "qa_inputs_document", [[10, 11], [20]])
    megatron(tmp_path / "qa_targets_document", [[12, 13], [21, 22]])
    for name in (tmp_path / "qa", tmp_path):
        batch = everything(open_samples(options(name), tokenizer, 7))
        assert batch.input_ids.tolist() == [[10, 11, 12, 13, 20, 21, 22]]
        assert batch.labels.tolist() == [[IGNORED, IGNORED, 12, 13, IGNORED, 21, 22]]
    megatron(tmp_path / "qa_targets_document", [[12, 13]])
    with pytest.raises(UserError, match="2 inputs and 1 targets"):
        describe_store(tmp_path / "qa")


def test_signs_of_another_tokenizer(tmp_path, tokenizer, caplog):
    with pytest.raises(UserError, match=r"token 4999.*another tokenizer"):
        open_samples(options(megatron(tmp_path / "large", [[5, 4999]])), tokenizer, 2)
    open_samples(options(megatron(tmp_path / "odd", [[5, 6, 99]] * 20)), tokenizer, 2)
    assert "may come from another tokenizer" in caplog.text


@pytest.mark.parametrize(
    ("place", "content", "message"),
    [
        (0, b"TNTIDX", "old layout"),
        (9, b"\x02", "version 2"),
        (17, b"\x06", "type code 6"),
        (17, b"\x07", "type code 7"),
        (18, struct.pack("<Q", 2**60), "header asks for"),
        (26, struct.pack("<Q", 2**64 - 1), "header asks for"),
        (46, struct.pack("<i", 2**31 - 1), "its index lists"),
    ],
)
def test_a_bad_index_is_refused_and_allocates_nothing(tmp_path, place, content, message):
    index = Path(f"{megatron(tmp_path / 'set', SEQUENCES)}.idx")
    whole = index.read_bytes()
    index.write_bytes(whole[:place] + content + whole[place + len(content) :])
    tracemalloc.start()
    with pytest.raises(UserError, match=message):
        describe_store(index)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def test_every_truncation_and_every_changed_byte_of_an_index_is_noticed(tmp_path):
    prefix = megatron(tmp_path / "set", SEQUENCES)
    index, binary = Path(f"{prefix}.idx"), Path(f"{prefix}.bin")
    whole = index.read_bytes()
    for place in range(len(whole)):
        for changed in (whole[:place], whole[:place] + bytes([whole[place] ^ 0x88]) + whole[place + 1 :]):
            index.write_bytes(changed)
            with pytest.raises(UserError):
                describe_store(prefix)
    index.write_bytes(whole)
    binary.write_bytes(binary.read_bytes()[:-2])
    with pytest.raises(UserError, match="truncated"):
        describe_store(prefix)
    binary.unlink()
    with pytest.raises(UserError, match=r"set.bin is missing"):
        describe_store(prefix)


def test_pytorch_weights_are_no_data_set(tmp_path):
    (tmp_path / "pytorch_model.bin").write_bytes(b"weights")
    assert not is_store(tmp_path) and not is_store(tmp_path / "pytorch_model.bin")
