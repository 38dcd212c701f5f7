"""The logits at step 0, against Wanda's score worked out with hooks on the stock model."""

import copy
from dataclasses import replace

import pytest
import torch

from maskllm.config.learn import LearnOptions
from maskllm.learning import Prior, learn
from maskllm.learning.optim.initial_logits import StartingPoint
from maskllm.learning.recipes import recipe_of
from maskllm.masks import difference
from maskllm.model.layers import prunable_layers
from maskllm.oneshot import input_sizes
from support.learning import by_name, english_splits, magnitude_mask, start_trainer, trained_model
from support.models import tiny_model

CPU = torch.device("cpu")


def hooked_sizes(model, samples):
    seen = {}
    for layer in prunable_layers(model):
        layer.module.register_forward_pre_hook(
            lambda _, inputs, key=layer.name: seen.update({key: inputs[0]})
        )
    model(samples.batch(0, 16).input_ids)
    return {name: inputs.flatten(0, -2).norm(dim=0) for name, inputs in seen.items()}


def first_logits(model, prior, firm=False, **settings):
    splits = english_splits()
    inputs = input_sizes(model, prunable_layers(model), splits.train, CPU, torch.float32)
    trainer = start_trainer(model, splits, **settings)
    trainer.optimizer.start_from(StartingPoint(trainer.flat.choices_of(prior), inputs, firm))
    return trainer, by_name(trainer, trainer.optimizer.masks.logits)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_logit_is_the_prior_plus_the_score_of_wanda(family):
    model = tiny_model(family)
    prior, sizes = magnitude_mask(model), hooked_sizes(copy.deepcopy(model), english_splits().train)
    _, found = first_logits(model, prior, state="lean-fp32", prior_strength=2, saliency=3)
    for name, logits in found.items():
        weight, kept = (t.T if family == "gpt2" else t for t in (model.get_parameter(name), prior[name]))
        score = weight.abs() * sizes[name]
        expected = 0.01 * (2 * kept + 3 * score / score.mean(1, keepdim=True)).reshape(-1, 4)
        torch.testing.assert_close(logits, expected - expected.mean(1, keepdim=True), rtol=0, atol=1e-6)


def test_each_expert_is_scored_on_its_own_scale():
    model = tiny_model("mixtral")
    prior, scaled = magnitude_mask(model), copy.deepcopy(model)
    scaled.model.layers[-1].mlp.experts.down_proj[1] *= 64
    torch.testing.assert_close(first_logits(scaled, prior)[1], first_logits(model, prior)[1], rtol=0, atol=0)


def test_a_row_of_zeros_starts_at_its_prior():
    model = tiny_model()
    prior = magnitude_mask(model, smallest=True)
    model.model.layers[0].mlp.up_proj.weight[3] = 0
    name = "model.layers.0.mlp.up_proj.weight"
    logits = first_logits(model, prior, state="lean-fp32")[1][name].view_as(prior[name])
    assert torch.equal(logits[3] > 0, prior[name][3])


@pytest.mark.parametrize("state", ["lean", "full"])
@pytest.mark.parametrize("firm", [False, True])
def test_saliency_overrules_a_prior_unless_it_is_firm(firm, state):
    model = tiny_model()
    prior = magnitude_mask(model, smallest=True)
    trainer, _ = first_logits(model, prior, firm, state=state)
    assert torch.equal(trainer.optimizer.choices(), trainer.flat.choices_of(prior)) == firm


def overruled(method, with_weights=False, **settings):
    """The share of groups that a run starts on another pattern than its prior's."""
    model = tiny_model()
    mask = replace(magnitude_mask(model, smallest=True), method=method)
    weights = {name: model.get_parameter(name).clone() for name in mask.entries if with_weights}
    options = LearnOptions(steps=1, update_weights=with_weights, **settings)
    return learn(model, english_splits(), Prior(mask, weights), options).history[0].changed


def test_a_learned_prior_counts_half_as_much_again():
    learned = overruled("learned", prior_strength=1)
    assert (
        0 < learned == overruled("magnitude", prior_strength=1.5) < overruled("magnitude", prior_strength=1)
    )


@pytest.mark.parametrize("method", ["sparsegpt", "learned"])
def test_a_prior_that_brings_weights_is_firm(method):
    assert overruled(method, with_weights=True, prior_strength=1) == 0


def test_a_short_run_leans_harder_on_a_one_shot_prior_alone():
    def strength(**settings):
        return recipe_of(LearnOptions(**settings)).prior_strength

    assert [strength(steps=steps) for steps in (25, 100, 2000)] == [1.2, 0.6, 0.6]
    assert strength(steps=25, prior="runs/general") == 0.6  # or a short transfer could flip nothing
    assert strength(steps=25, prior_strength=0.5) == 0.5


def test_the_default_learns_the_same_mask_whatever_the_size_of_the_weights():
    model = trained_model()
    scaled = copy.deepcopy(model)
    for block in scaled.model.layers:  # the same function, exactly
        block.mlp.up_proj.weight /= 16
        block.mlp.down_proj.weight *= 16

    def mask_of(model):
        prior = Prior(magnitude_mask(model, smallest=True))
        return learn(model, english_splits(), prior, LearnOptions(steps=10)).mask

    assert max(difference(mask_of(model), mask_of(scaled)).values()) == 0


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_weight_moves_in_inverse_proportion_to_its_input(family):
    model, splits = tiny_model(family, initializer_range=0.1), english_splits()
    gains = next(value for name, value in model.named_parameters() if ".0." in name and value.ndim == 1)
    gains[:3] = torch.tensor([30, 0.1, 0])  # a huge input, a faint one and a dead one
    sizes = hooked_sizes(copy.deepcopy(model), splits.train)
    trainer = start_trainer(model, splits, update_weights=True)
    updates = trainer.optimizer.updates
    updates.scale_by_inputs(input_sizes(model, prunable_layers(model), splits.train, CPU, torch.float32))
    before = updates.state.weights.clone()
    updates.state.gradient.fill_(1)
    updates.step(1, 0.1, torch.tensor(1.0))  # Adam's first step is as long as its rate

    moved = by_name(trainer, before - updates.state.weights)
    for layer in prunable_layers(model):
        size, rms = sizes[layer.name], layer.weight.square().mean().sqrt()
        expected = 0.1 * rms * (size[size > 0].median() / size).clamp(max=2)
        found = moved[layer.name].view(-1, layer.inputs)
        torch.testing.assert_close(found, expected.expand_as(found), rtol=0.01, atol=0)
