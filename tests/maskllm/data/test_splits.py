from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from maskllm.data import IGNORED, open_samples, open_splits, token_samples
from maskllm.data.samples import splits
from maskllm.data.samples.order import shuffled_index
from maskllm.data.tokens.corpus import Corpus
from maskllm.errors import UserError
from support.data import everything, jsonl, megatron, options


@given(st.integers(1, 300), st.integers(0, 2**31), st.integers(0, 10**12))
def test_each_sample_comes_once_in_any_epoch(size, seed, epoch):
    assert sorted(shuffled_index(epoch * size + n, size, seed) for n in range(size)) == list(range(size))


def test_the_order_is_shuffled_and_never_changes():
    def order(seed, start):
        return token_samples(range(2000), 2, seed).batch(start, 1000).input_ids[:, 0].numpy() // 2

    orders = [np.arange(1000), order(0, 0), order(0, 1000), order(1, 0)]
    assert np.abs(np.corrcoef(orders) - np.eye(4)).max() < 0.1
    # Checkpoints hold only a position, so a change here would repeat or skip data in resumed runs.
    assert order(0, 0)[:5].tolist() == [583, 485, 500, 403, 913]


def test_a_batch_depends_on_its_position_alone():
    samples = token_samples(torch.arange(1000), 10, seed=3)
    parts = [samples.batch(start, 30).input_ids for start in (150, 120, 90)]
    assert torch.cat(parts[::-1]).equal(token_samples(range(1000), 10, seed=3).batch(90, 90).input_ids)
    assert token_samples(range(35), 10).batch(2, 5).input_ids.tolist() == [list(range(20, 30))]


@given(
    st.lists(st.integers(1, 200), min_size=1, max_size=30),
    st.integers(2, 40),
    st.sampled_from([None, [0.98, 0.01, 0.01], [0.5, 0.5, 0], [0.1, 0.1, 0.8], [1, 0, 0]]),
    st.booleans(),
)
def test_splits_are_disjoint_complete_and_never_empty(lengths, seq_len, shares, examples):
    ends = np.cumsum(lengths)
    whole = splits.Stretch(Corpus("c", "", np.arange(ends[-1]), ends, examples), range(ends[-1]), None)
    if len(lengths) < 3 if examples else ends[-1] < 3 * seq_len:
        with pytest.raises(UserError, match="Too little"):
            splits._split(whole, shares, seq_len)
        return
    spans = [stretch.span for stretch in splits._split(whole, shares, seq_len)]
    assert [place for span in spans for place in span] == list(whole.span)
    assert all(len(span) and span.stop in ends if examples else len(span) >= seq_len for span in spans)


def test_one_small_document_gives_three_splits(text_file, tokenizer):
    ids = [*tokenizer(text_file.read_text().rstrip()).input_ids, tokenizer.eos_token_id]
    found, held_out = open_splits(options(text_file), tokenizer, 256), round(0.05 * len(ids))
    assert len(found.train) == (len(ids) - 2 * held_out) // 256
    for samples, start in ((found.validation, -2 * held_out), (found.test, -held_out)):
        assert everything(samples).input_ids.flatten().tolist() == ids[start:][: held_out // 256 * 256]
    assert (
        open_splits(options(text_file, seed=1), tokenizer, 256).train.fingerprint != found.train.fingerprint
    )


def test_no_document_is_shared_by_two_splits(tmp_path, tokenizer):
    prefix = megatron(tmp_path / "set", [[n] * (5 + n % 7) for n in range(3, 403)])
    found = open_splits(options(prefix), tokenizer, 8)
    seen = [
        set(everything(s).input_ids.flatten().tolist()) for s in (found.train, found.validation, found.test)
    ]
    assert sum(map(len, seen)) == len(set.union(*seen)) > 395


def test_short_documents_are_joined_and_too_little_text_is_refused(tmp_path, tokenizer):
    ten, twenty = "1 2 3 4 5", "1 2 3 4 5 6 7 8 9 0"
    size = len(tokenizer(ten).input_ids) + 1
    found = open_splits(options(jsonl(tmp_path / "short.jsonl", [ten] * 200)), tokenizer, 64)
    assert len(found.train) >= 180 * size // 64 - 1 and found.train.batch(1000, 2).input_ids.shape == (2, 64)
    count = len(tokenizer(twenty).input_ids) + 1
    with pytest.raises(UserError, match=f"found {count} tokens, and 192 are needed"):
        open_splits(options(jsonl(tmp_path / "little.jsonl", [twenty])), tokenizer, 64)


@pytest.fixture
def sets(tmp_path):
    """Data sets in which each window of 2 is known by its token."""
    spans = {"a": range(10, 110), "b": range(200, 240), "c": range(300, 310)}
    return [megatron(tmp_path / name, [[n, n] for n in span]) for name, span in spans.items()]


def firsts(samples, start=0, count=None):
    return samples.batch(start, count or len(samples)).input_ids[:, 0].tolist()


def test_a_blend_keeps_its_weights_everywhere_and_each_source_its_epochs(sets, tokenizer):
    found = open_splits(options(0.7, sets[0], 0.3, sets[1], 0, sets[2]), tokenizer, 2)
    for start in (0, 65_500, 10**12):
        assert sum(token < 200 for token in firsts(found.train, start, 100)) in (69, 70, 71)
    second = [token for token in firsts(found.train, 0, 300) if token >= 200]
    assert Counter(second[:72]) == dict.fromkeys(range(200, 236), 2)
    assert sorted(firsts(found.validation)) == [100, 101, 102, 103, 104, 236, 237]


def test_a_small_source_does_not_shrink_the_held_out_text_of_another(sets, tokenizer):
    test = open_splits(options(1, sets[0], 1, sets[2]), tokenizer, 2).test
    assert firsts(test) == [105, 309, 106, 107, 108, 109]
    assert [test.source(position) for position in range(3)] == [str(sets[n]) for n in (0, 2, 0)]


def test_sources_without_weights_give_each_sample_once(sets, tokenizer):
    train = open_splits(options(sets[0], sets[1]), tokenizer, 2).train
    assert sorted(firsts(train)) == [*range(10, 100), *range(200, 236)]


def test_held_out_data_of_its_own(sets, tokenizer):
    found = open_splits(options(sets[0], validation_data=str(sets[1]), test_data=str(sets[2])), tokenizer, 2)
    assert (len(found.train), firsts(found.validation), firsts(found.test)[0]) == (
        100,
        [*range(200, 240)],
        300,
    )
    found = open_splits(options(sets[0], validation_data=str(sets[2])), tokenizer, 2)
    assert (firsts(found.validation), firsts(found.test)) == ([*range(300, 305)], [*range(305, 310)])


def test_a_caller_that_needs_little_does_not_tokenise_everything(text_file, tokenizer):
    for limit in (None, 10**9):
        found = open_splits(options(text_file, max_tokens=limit), tokenizer, 10, enough=100, at_least=0)
        assert len(found.train) == 144


@pytest.mark.parametrize("split", ["0,1,1", "1,2,3,4", "a,b", "90,-5,15", "1,nan", "1,inf"])
def test_a_bad_split_is_refused(split):
    with pytest.raises(UserError, match="98,1,1"):
        options(split=split)


@pytest.mark.parametrize("ends", ["ignore", "skip-loss", "isolate"])
def test_where_documents_meet(tmp_path, tokenizer, ends):
    prefix = megatron(tmp_path / "set", [[10, 11, 2], [20, 2], [30, 31, 32, 33, 2]])
    batch = everything(open_samples(options(prefix, document_ends=ends), tokenizer, 5))
    assert batch.labels.tolist() == [[10, 11, 2, 20 if ends == "ignore" else IGNORED, 2], [30, 31, 32, 33, 2]]
    if ends == "isolate":
        assert batch.position_ids.tolist() == [[0, 1, 2, 0, 1], [0, 1, 2, 3, 4]]
    else:
        assert batch.position_ids is None
