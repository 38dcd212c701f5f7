"""--format: learning with the rounding of a packed export."""

import copy

import pytest
import torch

from maskllm.config.learn import LearnOptions
from maskllm.evaluation import perplexity
from maskllm.learning import apply_with_weights, learn
from maskllm.model.layers import prunable_layers
from maskllm.model.weight_format import round_activations, weight_format
from support.learning import (
    by_name,
    english_splits,
    magnitude_mask,
    magnitude_prior,
    start_trainer,
    trained_model,
)
from support.models import tiny_model


def round_in_place(model, name):
    format = weight_format(name)
    for layer in prunable_layers(model):
        layer.weight.copy_(layer.inputs_last(format.round(layer.inputs_last(layer.weight))))
        if format.rounds_activations:
            layer.module.register_forward_pre_hook(lambda _, inputs: round_activations(inputs[0]))


@pytest.mark.parametrize("format", ["packed-int4", "packed-fp8", "packed-fp8-dynamic"])
@pytest.mark.parametrize(("family", "sizes"), [("llama", {"intermediate_size": 136}), ("gpt2", {})])
def test_the_gradient_is_that_of_the_rounded_model_against_an_exact_teacher(family, sizes, format):
    model, splits = tiny_model(family, initializer_range=0.1, **sizes), english_splits()
    trainer = start_trainer(model, splits, recipe="fixed", update_weights=True, format=format, steps=10)
    batch = splits.train.batch(0, 4)
    trainer.step(9, batch)

    student = copy.deepcopy(model)
    magnitude_mask(model).apply(student)
    round_in_place(student, format)
    wanted, found = (
        m(batch.input_ids).logits[:, :-1].log_softmax(-1) for m in (model, student.requires_grad_())
    )
    (wanted.exp() * (wanted - found)).sum(-1).mean().backward()
    for weight, gradient in trainer.flat.gather(trainer.flat.gradient):
        expected = student.get_parameter(weight.layer.name).grad
        assert (weight.shaped(gradient, weight.shape) - expected).norm() < 1e-3 * expected.norm()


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
    round_in_place(model, settings["format"])

    torch.testing.assert_close(model.state_dict(), stored, rtol=0, atol=0)
    tolerance = 0.01 if "dtype" in settings else 1e-4
    assert perplexity(model, splits.validation).loss == pytest.approx(learned.best_loss, abs=tolerance)


def test_experts_are_not_rounded_since_no_export_packs_them():
    model, splits = tiny_model("mixtral"), english_splits()
    trainer = start_trainer(model, splits, format="packed-int4")
    trainer.validate(splits.validation, trainer.optimizer.choices())
    for name, values in by_name(trainer, trainer.flat.masked).items():
        original = model.get_parameter(name).view_as(values)
        assert torch.equal(values, original * (values != 0)) == ("experts" in name)


def test_a_layer_that_is_fused_with_a_dense_one_is_not_rounded():
    trainer = start_trainer(tiny_model(), english_splits(), format="packed-int4", keep_dense=["k_proj"])
    rounded = {weight.layer.name.split(".")[-2] for weight in trainer.rounding.weights}
    assert rounded == {"o_proj", "gate_proj", "up_proj", "down_proj"}
