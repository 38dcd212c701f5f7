import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from maskllm.kernels.mask_step import noise, reference
from maskllm.kernels.mask_step.state import Adam, MaskDraw
from maskllm.learning.parallel.layout import Layout, Shard, assemble
from maskllm.learning.parallel.ranks import Group
from support import mask_kernels
from support.mask_kernels import CASES, WEIGHT_CASES, check_parity, check_weight_parity, random_state


def test_philox_gives_the_published_answers(monkeypatch):
    # The known-answer vectors of Salmon et al.'s Random123, which are for ten rounds.
    monkeypatch.setattr(noise, "ROUNDS", 10)

    def words(key, counter):
        return [int(word) for word in noise.philox(key, *torch.tensor(counter))]

    assert words((0, 0), [0] * 4) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert words((2**32 - 1,) * 2, [2**32 - 1] * 4) == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]


@given(st.integers(2, 90), st.integers(2, 60), st.booleans(), st.integers(1, 3), st.data())
def test_every_layout_draws_the_same_noise(rows, width, by_rows, replicas, data):
    def drawn(shards, replicas):
        for shard in shards:
            for rank in range(replicas):
                layout = Layout([shard], Group(rank, replicas))
                values = noise.uniform(layout.tiles(), 5, 2, noise.Stream.GUMBEL, 6).T
                yield from ((piece, values[piece.span]) for piece in layout.pieces)

    whole = Shard("w", rows, width, rows, width)
    cut = data.draw(st.integers(1, (rows if by_rows else width) - 1))
    if by_rows:
        halves = replace(whole, rows=cut), replace(whole, rows=rows - cut, first_row=cut)
    else:
        halves = replace(whole, width=cut), replace(whole, width=width - cut, first_column=cut)
    assert torch.equal(assemble(drawn(halves, replicas)), assemble(drawn([whole], 1)))


@pytest.mark.parametrize("word", [0, 2**32 - 1])
def test_the_most_extreme_noise_stays_finite(monkeypatch, word):
    monkeypatch.setattr(noise, "philox", lambda _key, groups, *_: [torch.full_like(groups, word)] * 4)
    state, sampling = random_state("full", torch.bfloat16), MaskDraw(0, 0, 500, 0.05, 1, hard=False)
    state.weights.fill_(1)
    reference.sample(state, sampling)
    reference.pull_back(state, sampling, 1e-5, add=False)
    torch.testing.assert_close(
        state.masked.float().sum(1), torch.full((len(state.masked),), 2.0), rtol=0.01, atol=0
    )
    assert state.logit_gradient.isfinite().all()


def test_int16_logits_keep_updates_smaller_than_their_last_digit():
    state = random_state("lean", torch.float32)
    state.logits.zero_(), state.second_moment.zero_(), state.gradient.fill_(-1)
    reference.update(
        state, Adam(0, 1, learning_rate=0.1 * state.unit, eps=0, clip=torch.tensor(1.0), beta1=0)
    )
    assert state.logits.float().mean() == pytest.approx(0.1, abs=0.01)


@pytest.mark.slow
def test_kernels_match_their_reference_in_the_interpreter():
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(
        [sys.executable, mask_kernels.__file__], env=environment, capture_output=True, text=True
    )
    assert f"{len(CASES + WEIGHT_CASES)} cases agree" in done.stdout, done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "dtype", "hard"), CASES)
def test_kernels_match_their_reference_on_a_gpu(kind, dtype, hard):
    check_parity(kind, dtype, hard, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "add"), WEIGHT_CASES)
def test_the_weights_kernels_match_their_reference_on_a_gpu(dtype, add):
    check_weight_parity(dtype, add, "cuda")
