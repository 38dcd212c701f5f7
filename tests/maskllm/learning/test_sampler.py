"""Replies from inside a worker, against a stock model with no cache."""

import copy

import pytest
import torch

from maskllm.learning import decoding, sampler
from maskllm.learning.parallel.ranks import Ranks
from maskllm.learning.sampler import Question, ReplySampler
from maskllm.model.head import Head
from maskllm.model.layers import text_decoder
from support.architectures import tiny_architecture
from support.learning import english_splits, magnitude_mask, start_trainer
from support.models import tiny_model

PROMPTS = [[5], [7, 8, 9, 10, 11], [20, 21], list(range(30, 52))]
STOPS = list(range(100, 130))


def sampler_of(model):
    return ReplySampler(model, Head(model), Ranks(), model.device)


def greedy(model, prompt, limit, stops=STOPS):
    ids = list(prompt)
    while len(ids) < len(prompt) + limit and (ids == prompt or ids[-1] not in stops):
        ids.append(
            int(model(torch.tensor([ids], device=model.device), use_cache=False).logits[0, -1].argmax())
        )
    return ids[len(prompt) :]


@pytest.fixture(autouse=True)
def short_stages(monkeypatch):
    monkeypatch.setattr(sampler, "STAGES", (5, 9))
    monkeypatch.setattr(sampler, "MOST_PREFILL", 24)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("family", "is_fast"),
    [
        ("llama", True),
        ("gpt2", True),
        ("mixtral", True),
        ("gemma2", False),
        ("bloom", False),
        ("lfm2", False),
    ],
)
def test_greedy_replies_are_the_stock_models(family, is_fast, device):
    if family == "lfm2":  # a convolution passes tokens on, beside the attention
        model = tiny_architecture(family, layer_types=["conv", "full_attention"]).to(device)
    else:
        model = tiny_model(family, initializer_range=0.2).to(device)
    assert decoding.takes_our_cache(text_decoder(model), 40, model.device) == is_fast
    found = sampler_of(model)([Question(prompt, 12 + n) for n, prompt in enumerate(PROMPTS)], STOPS)
    assert found == [greedy(model, prompt, 12 + n) for n, prompt in enumerate(PROMPTS)]


def test_a_reply_ends_at_the_models_last_position():
    model = tiny_model("gpt2", initializer_range=0.2, max_position_embeddings=24)
    found = sampler_of(model)([Question(prompt, 6) for prompt in [*PROMPTS, [3] * 24]], [])
    assert found == [*(greedy(model, prompt, min(6, 24 - len(prompt)), []) for prompt in PROMPTS), []]


def test_a_sampled_reply_depends_on_its_seed_and_not_on_its_batch_or_cache(monkeypatch):
    model = tiny_model(initializer_range=0.1)
    requests = [Question(prompt, 12, seed) for prompt in PROMPTS for seed in ("", "a", "b")]
    found = sampler_of(model)(requests, STOPS)
    assert found[::3] == [greedy(model, prompt, 12) for prompt in PROMPTS]
    assert len(set(map(tuple, found))) == len(found)
    monkeypatch.setattr(sampler, "MOST_ROWS", 5)
    monkeypatch.setattr(sampler, "STAGES", (7, 7))
    monkeypatch.setattr(decoding, "takes_our_cache", lambda *_: False)
    assert sampler_of(model)(requests[::-1], STOPS) == found[::-1]


def test_tokens_are_drawn_with_the_models_probabilities():
    model = tiny_model(initializer_range=0.3)
    found = sampler_of(model)([Question([5], 1, str(n)) for n in range(4000)], [])
    expected = 4000 * model(torch.tensor([[5]])).logits[0, 0].softmax(-1)
    counts = torch.tensor(found).flatten().bincount(minlength=len(expected))
    assert expected.max() > 100 and ((counts - expected).abs() < 5 * (expected + 1).sqrt()).all()


def test_a_trainer_answers_as_its_hard_mask_or_as_its_teacher():
    dense = tiny_model(initializer_range=0.2)
    trainer, sparse = start_trainer(dense, english_splits(), recompute=1), copy.deepcopy(dense)
    magnitude_mask(dense).apply(sparse)
    trainer.harden(trainer.flat.choices_of(magnitude_mask(dense)))
    for model in (sparse, dense):
        found = trainer.replies(PROMPTS, 6, STOPS, dense=model is dense)
        assert found == [greedy(model, prompt, 6) for prompt in PROMPTS]
