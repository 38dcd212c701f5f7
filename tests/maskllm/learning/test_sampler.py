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


def test_a_reply_does_not_depend_on_its_batch(monkeypatch):
    monkeypatch.setattr(sampler, "MOST_ROWS", 3)
    model, prompts = tiny_model(initializer_range=0.2), [*PROMPTS, *PROMPTS[::-1]]
    found = sampler_of(model)([Question(prompt, 12) for prompt in prompts], STOPS)
    assert found == [greedy(model, prompt, 12) for prompt in prompts]


def test_a_trainer_answers_as_its_hard_mask_or_as_its_teacher():
    dense = tiny_model(initializer_range=0.2)
    trainer, sparse = start_trainer(dense, english_splits(), recompute=1), copy.deepcopy(dense)
    magnitude_mask(dense).apply(sparse)
    trainer.harden(trainer.flat.choices_of(magnitude_mask(dense)))
    for model in (sparse, dense):
        found = trainer.replies(PROMPTS, 6, STOPS, dense=model is dense)
        assert found == [greedy(model, prompt, 6) for prompt in PROMPTS]
