"""Where a run starts, through the public functions."""

import copy

import pytest
import torch

import maskllm
from maskllm import oneshot
from maskllm.config.learn import LearnOptions
from maskllm.evaluation.in_memory import perplexity
from maskllm.learning import learn, make_prior
from maskllm.model.patterns import Pattern
from support.learning import english_splits, trained_model
from support.models import english, tiny_model
from support.recipes import FORMER

TEXTS = english()[:30_000].split("\n\n")
SMALL = {"texts": TEXTS, "seq_len": 32, "calibration_samples": 16}
STILL = {"steps": 1, "update_weights": True, "weight_learning_rate": 1e-12}


@pytest.fixture(scope="module")
def dense():
    return trained_model()


@pytest.fixture(scope="module")
def sparse(dense, tokenizer):
    """As another tool would leave it: pruned, with changed weights, and with no file of ours."""
    model = copy.deepcopy(dense)
    maskllm.prune(model, tokenizer, update_weights=True, **SMALL)
    return model


@pytest.mark.parametrize("recipe", ["auto", "fixed"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_trained_weights_start_at_those_of_sparsegpt(family, recipe, tokenizer):
    pruned, learned = tiny_model(family), tiny_model(family)
    maskllm.prune(pruned, tokenizer, update_weights=True, **SMALL)
    maskllm.learn(learned, tokenizer, recipe=recipe, **STILL, **SMALL)
    torch.testing.assert_close(learned.state_dict(), pruned.state_dict(), rtol=0, atol=1e-8)


@pytest.mark.parametrize(
    ("settings", "changed"),
    [({}, False), ({"update_weights": True}, True), ({"update_weights": True, "saliency": 0}, False)],
)
def test_trained_weights_take_the_update_unless_the_logits_start_at_random(dense, settings, changed):
    options, before = LearnOptions(steps=5, **settings), copy.deepcopy(dense.state_dict())
    prior = make_prior(dense, english_splits(), options).for_run(dense, options)
    assert bool(prior.weights) == prior.mask.weights_changed == changed
    torch.testing.assert_close(dense.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("recipe", [{}, FORMER["quick"], {"recipe": "fixed"}], ids=["auto", "hard", "fixed"])
def test_training_the_weights_beats_the_update_of_sparsegpt(dense, recipe):
    splits, options = english_splits(), LearnOptions(steps=20, **recipe, update_weights=True)
    peer = copy.deepcopy(dense)
    oneshot.prune(peer, splits.train, LearnOptions(update_weights=True), torch.device("cpu"))
    learned = learn(dense, splits, make_prior(dense, splits, options).for_run(dense, options), options)
    assert learned.history[0].validation_loss == pytest.approx(
        perplexity(peer, splits.validation).loss, abs=1e-5
    )
    assert learned.best_loss < learned.history[0].validation_loss


def test_a_sparse_model_as_the_prior_brings_its_weights(dense, sparse, tokenizer, tmp_path):
    sparse.save_pretrained(tmp_path)
    model = copy.deepcopy(dense)
    maskllm.learn(model, tokenizer, prior=tmp_path, recipe="fixed", **STILL, **SMALL)
    torch.testing.assert_close(model.state_dict(), sparse.state_dict(), rtol=0, atol=1e-8)


def test_frozen_weights_stay_the_originals_whatever_the_prior_brings(dense, sparse, tokenizer, tmp_path):
    sparse.save_pretrained(tmp_path)
    model = copy.deepcopy(dense)
    mask = maskllm.learn(model, tokenizer, prior=tmp_path, steps=2, **SMALL)
    assert not mask.weights_changed
    for name in mask.names:
        assert torch.equal(model.get_parameter(name), dense.get_parameter(name) * mask[name])


def test_a_model_with_no_dense_original_recovers_on_the_text(sparse, tokenizer, tmp_path):
    sparse.save_pretrained(tmp_path)
    model, settings = copy.deepcopy(sparse), {"prior": tmp_path, "recipe": "fixed", "update_weights": True}
    with pytest.raises(maskllm.UserError, match="no dense weights to distil from"):
        maskllm.learn(model, tokenizer, loss="distill", **settings, **SMALL)

    mask = maskllm.learn(model, tokenizer, steps=20, **settings, **SMALL)
    before, after = (maskllm.evaluate(m, tokenizer, texts=TEXTS, seq_len=32).loss for m in (sparse, model))
    assert after < before - 0.01
    for name in mask.names:
        assert torch.equal(model.get_parameter(name) != 0, sparse.get_parameter(name) != 0)
        assert Pattern(2, 4).holds(model.get_parameter(name) != 0)


def test_an_unstructured_mask_cannot_be_held(dense, tokenizer):
    mask = maskllm.prune(copy.deepcopy(dense), method="magnitude", pattern="unstructured")
    with pytest.raises(maskllm.UserError, match="cannot be held as 2:4"):
        maskllm.learn(dense, tokenizer, prior=mask, recipe="fixed", **STILL, **SMALL)
