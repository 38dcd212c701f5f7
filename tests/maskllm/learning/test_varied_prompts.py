"""Swapping tokens of the prompts when a run reads them again."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from maskllm.config.data import DataOptions
from maskllm.config.learn import LearnOptions
from maskllm.data import IGNORED, open_splits
from maskllm.data.samples.base import Shuffled
from maskllm.data.samples.packing import Packed
from maskllm.data.tokens.corpus import Corpus
from maskllm.learning import learn
from maskllm.learning.trainer import Trainer
from maskllm.learning.varied_prompts import NEIGHBOURS, VariedPrompts, nearest_tokens
from support.learning import english_splits, magnitude_prior, write_pairs
from support.models import tiny_model, tiny_tokenizer

OPEN, TURN, END = range(3)
GROUP = NEIGHBOURS + 1  # tokens that lie close together, far from all others
SEEDED = torch.Generator().manual_seed(0)
EMBEDDINGS = torch.eye(12).repeat_interleave(GROUP, 0) + 0.01 * torch.randn(12 * GROUP, 12, generator=SEEDED)
WORDS = st.lists(st.integers(GROUP, len(EMBEDDINGS) - 1), min_size=1, max_size=6)


def packed(chats):
    marked = [[*(~token for token in (OPEN, *ask, TURN)), *answer, END] for ask, answer in chats]
    tokens, ends = np.concatenate(marked), np.cumsum(list(map(len, marked)))
    return Shuffled(Packed(Corpus("chats", "", tokens, ends, examples=True), range(len(tokens)), 32), 0)


@given(st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=12), st.floats(0.1, 1), st.integers(0, 9))
def test_only_a_prompts_own_tokens_change_and_the_answer_follows_them(chats, chance, seed):
    plain = packed(chats)
    varied = VariedPrompts(plain, EMBEDDINGS, chance, seed)
    for position in range(3 * len(plain)):
        before, after = plain.row(position), varied.row(position)
        assert position >= len(plain) or (before.input_ids == after.input_ids).all()
        assert (before.position_ids == after.position_ids).all()
        assert (after.labels == np.where(before.labels == IGNORED, IGNORED, after.input_ids)).all()
        for (old, labels), (new, _) in zip(before.segments(), after.segments(), strict=True):
            pairs = set(zip(old, new, strict=True))
            assert len(pairs) == len(set(old))  # a token has one fate in its example
            for was, now in (pair for pair in pairs if pair[0] != pair[1]):
                assert was in old[labels == IGNORED] and was // GROUP == now // GROUP > 0


def test_a_token_is_swapped_less_often_the_more_prompts_have_it():
    rare, common = GROUP, 2 * GROUP
    plain = packed([([rare], [rare])] * 10 + [([common], [common])] * 90)
    varied = VariedPrompts(plain, EMBEDDINGS, 0.5, seed=0)
    before, after = (each.batch(len(plain), 200 * len(plain)).labels for each in (plain, varied))
    shares = [(after[before == token] != token).float().mean().item() for token in (rare, common)]
    assert shares == pytest.approx([0.5 * 0.9, 0.5 * 0.1], rel=0.1)
    assert set(after[before == rare].tolist()) == set(range(GROUP, 2 * GROUP))
    assert not torch.equal(*after.chunk(2))


def test_neighbours_are_the_nearest_by_cosine_whatever_all_embeddings_share():
    embeddings = torch.randn(600, 16, generator=torch.Generator().manual_seed(1))
    embeddings -= embeddings.mean(0)
    cosines = torch.cosine_similarity(embeddings[:, None], embeddings[None], dim=2).fill_diagonal_(-1)
    cosines[:, :5] = -1
    found = nearest_tokens(embeddings + 30, range(600), range(5))
    torch.testing.assert_close(cosines.gather(1, found), cosines.topk(NEIGHBOURS).values, rtol=0, atol=5e-3)


@pytest.mark.parametrize("is_task", [True, False])
def test_a_run_learns_varied_prompts_once_it_has_read_them_all(is_task, tmp_path, monkeypatch):
    pairs = DataOptions(data=(str(write_pairs(tmp_path / "pairs.jsonl")),))
    splits = open_splits(pairs, tiny_tokenizer(), 64) if is_task else english_splits()
    windows, learned = len(splits.train), []
    monkeypatch.setattr(Trainer, "step", lambda _self, _step, batch: learned.append(batch.input_ids))
    options = LearnOptions(recipe="task", steps=2, batch_size=windows, own_replies=0, vary_prompts=0.3)
    learn(model := tiny_model(), splits, magnitude_prior(model), options)
    first, second = (splits.train.batch(start, windows).input_ids for start in (0, windows))
    assert torch.equal(learned[0], first)
    changed = (learned[1] != second).float().mean()
    assert 0.1 < changed < 0.3 if is_task else changed == 0
