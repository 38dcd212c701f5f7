"""--format: learning with the rounding of a packed export."""

import copy

import pytest
import torch

from maskllm.config.learn import LearnOptions
from maskllm.evaluation.in_memory import perplexity
from maskllm.learning import learn
from maskllm.learning.identity import as_begun, changes, identity_of
from maskllm.masks.load import apply_with_weights
from maskllm.model.layers import prunable_layers
from support.learning import (
    english_splits,
    magnitude_mask,
    magnitude_prior,
    start_trainer,
    trained_model,
)
from support.models import tiny_model
from support.packed import round_as_exported, tiny_mixture


def assert_gradient_is_the_rounded_models(model, format, dense=(), **settings):
    splits = english_splits()
    trainer = start_trainer(
        model, splits, recipe="fixed", update_weights=True, format=format, steps=10, **settings
    )
    batch = splits.train.batch(0, 4)
    trainer.step(9, batch)

    student = copy.deepcopy(model)
    mask = magnitude_mask(model)
    mask.entries = {weight.layer.name: mask.entries[weight.layer.name] for weight in trainer.flat.weights}
    mask.apply(student)
    round_as_exported(student, format, dense, settings.get("dense_layers", "fp8"))
    wanted, found = (
        m(batch.input_ids).logits[:, :-1].log_softmax(-1) for m in (model, student.requires_grad_())
    )
    (wanted.exp() * (wanted - found)).sum(-1).mean().backward()
    for weight, gradient in trainer.flat.gather(trainer.flat.gradient):
        expected = student.get_parameter(weight.layer.name).grad
        assert (weight.shaped(gradient, weight.shape) - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("format", ["packed-int4", "packed-fp8", "packed-fp8-dynamic"])
@pytest.mark.parametrize(("family", "sizes"), [("llama", {"intermediate_size": 136}), ("gpt2", {})])
def test_the_gradient_is_that_of_the_rounded_model_against_an_exact_teacher(family, sizes, format):
    assert_gradient_is_the_rounded_models(tiny_model(family, initializer_range=0.1, **sizes), format)


@pytest.mark.parametrize(
    "settings",
    [
        {"format": "packed-int4"},
        {"format": "packed-int4", "update_weights": True, "dtype": "bfloat16"},
        {"format": "packed-fp8-dynamic", "update_weights": True},
    ],
)
def test_the_result_holds_the_very_values_that_were_validated(settings):
    model, splits = trained_model(), english_splits()
    learned = learn(model, splits, magnitude_prior(model), LearnOptions(steps=8, **settings))
    assert all(type(layer.module) is torch.nn.Linear for layer in prunable_layers(model))
    apply_with_weights(model, learned.mask, learned.weights)
    stored = copy.deepcopy(model.state_dict())
    round_as_exported(model, settings["format"])

    torch.testing.assert_close(model.state_dict(), stored, rtol=0, atol=0)
    tolerance = 0.01 if "dtype" in settings else 1e-4
    assert perplexity(model, splits.validation).loss == pytest.approx(learned.best_loss, abs=tolerance)


@pytest.mark.parametrize("format", ["packed-int4", "packed-fp8-dynamic"])
def test_experts_are_rounded_as_their_export_is(format):
    assert_gradient_is_the_rounded_models(tiny_mixture("mixtral"), format)


@pytest.mark.parametrize("dense_layers", ["fp8", "int4", "keep"])
def test_dense_layers_and_those_fused_with_them_are_rounded_as_their_export_is(dense_layers):
    kept, dense = ["k_proj", "layers.0.mlp"], ["q_proj", "k_proj", "v_proj", "layers.0.mlp"]
    settings = {"keep_dense": kept, "dense_layers": dense_layers}
    assert_gradient_is_the_rounded_models(tiny_mixture("mixtral"), "packed-int4", dense, **settings)


def test_a_run_from_before_dense_layers_were_rounded_keeps_them():
    options = LearnOptions(format="packed-int4")
    new = identity_of(options, 32, {})
    old = {name: value for name, value in new.items() if name != "dense_layers"}
    for stored, format in (new, "fp8"), (old, "keep"):
        resumed = as_begun(options, stored)
        assert resumed.dense_format == format and not changes(stored, identity_of(resumed, 32, {}))
    assert changes(old, new) == ["--dense-layers was keep, now fp8"]
