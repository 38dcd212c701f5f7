import copy

import numpy as np
import pytest
import torch
from torch import nn

from maskllm import UserError, oneshot
from maskllm.config.prune import METHODS, PruneOptions
from maskllm.data import token_samples
from maskllm.model.layers import prunable_layers
from maskllm.model.patterns import Pattern
from maskllm.oneshot.sparsegpt import factorize, sparsegpt
from support.models import tiny_model

CPU = torch.device("cpu")
SAMPLES = token_samples(np.random.default_rng(0).integers(3, 512, 8 * 32), 32, None)
DOWN = "model.layers.0.mlp.down_proj.weight"


def prune(model, samples=SAMPLES, device=CPU, dtype=None, **options):
    options = PruneOptions(calibration_samples=len(samples), **options)
    return oneshot.prune(model, samples, options, device, dtype)


def assert_valid(model, mask, kept=2, group=4):
    assert mask.names
    for layer in mask.layers(model):
        keep = mask[layer.name]
        assert (layer.inputs_last(keep).unflatten(-1, (-1, group)).sum(-1) == kept).all()
        assert layer.weight.isfinite().all() and not layer.weight[~keep].any()
        assert layer.weight.flatten(-2).any(-1).all()


@pytest.mark.parametrize("method", METHODS)
def test_masks_equal_those_from_whole_forward_passes(method):
    model, oracle = tiny_model(), tiny_model()
    mask = prune(model, method=method, update_weights=method == "sparsegpt").mask
    inputs = {}
    for layer in prunable_layers(oracle):
        layer.module.register_forward_pre_hook(lambda m, args: inputs.update({m: args[0].flatten(0, 1)}))
    for block in range(2):
        oracle(SAMPLES.batch(0, 8).input_ids)
        for layer in [layer for layer in prunable_layers(oracle) if layer.block == block]:
            weight, x = layer.weight, inputs[layer.module]
            if method == "sparsegpt":
                sparsegpt(weight, factorize(x.T @ x, 0.01), Pattern(2, 4))
            else:
                scores = (weight.abs() * (x.norm(dim=0) if method == "wanda" else 1)).view(-1, 4)
                weight.view(-1, 4).scatter_(1, scores.topk(2, largest=False).indices, 0)
            assert torch.equal(mask[layer.name], weight != 0)
            torch.testing.assert_close(model.get_parameter(layer.name), weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sparsegpt_picks_one_mask_with_and_without_its_update(dtype):
    dense, frozen, updated = (tiny_model(dtype=dtype) for _ in range(3))
    mask, other = prune(frozen).mask, prune(updated, update_weights=True).mask
    assert mask.fingerprint() == other.fingerprint()
    assert other.weights_changed and not mask.weights_changed
    for name, weight in dense.named_parameters():
        assert torch.equal(frozen.get_parameter(name), weight * mask[name] if name in mask else weight)
    ids = SAMPLES.batch(0, 8).input_ids
    errors = [(model(ids).logits - dense(ids).logits).float().norm() for model in (updated, frozen)]
    assert errors[0] < errors[1]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("kept", "group"), [(1, 4), (4, 8)])
def test_other_patterns(method, kept, group):
    model = tiny_model()
    pruned = prune(model, method=method, pattern=f"{kept}:{group}")
    assert_valid(model, pruned.mask, kept, group)
    assert any("No kernel speeds up" in note for note in pruned.notes)


@pytest.mark.parametrize("method", METHODS)
def test_unstructured(method):
    model = tiny_model()
    pruned = prune(model, method=method, pattern="unstructured", sparsity=0.75)
    assert pruned.mask.pattern is None and "No kernel speeds up unstructured" in pruned.notes[0]
    assert all((layer.weight == 0).float().mean() == 0.75 for layer in prunable_layers(model))
    # Wanda alone compares within rows.
    assert bool((pruned.mask[DOWN].sum(1) == 32).all()) == (method == "wanda")


@pytest.mark.parametrize("method", METHODS)
def test_transposed_layers_get_the_masks_of_equivalent_linear_ones(method):
    model = tiny_model("gpt2")
    for layer in prunable_layers(model):
        layer.module.bias.normal_(std=0.02)
    other = copy.deepcopy(model)
    for layer in prunable_layers(other):
        linear = nn.Linear(*layer.weight.shape).requires_grad_(False)
        linear.load_state_dict({"weight": layer.weight.T, "bias": layer.module.bias})
        other.set_submodule(layer.name.removesuffix(".weight"), linear)
    biases = [layer.module.bias.clone() for layer in prunable_layers(model)]
    mask, expected = prune(model, method=method).mask, prune(other, method=method).mask
    assert len(mask.names) == 8
    for layer, bias in zip(prunable_layers(model), biases, strict=True):
        assert torch.equal(mask[layer.name].T, expected[layer.name]) and torch.equal(layer.module.bias, bias)
        assert (layer.weight.unflatten(0, (-1, 4)).count_nonzero(1) == 2).all()


@pytest.mark.parametrize("method", ["wanda", "sparsegpt"])
def test_starved_experts_fall_back_to_magnitude_and_are_named(method):
    model = tiny_model("mixtral", num_local_experts=8, num_experts_per_tok=1)
    dense, samples = copy.deepcopy(model), token_samples(np.array([5, 6, 7, 8]), 4, None)
    routes = []
    dense.model.layers[0].mlp.experts.register_forward_pre_hook(lambda m, args: routes.append(args[1]))
    dense(samples.batch(0, 1).input_ids)
    starved = sorted(set(range(8)) - set(routes[0].flatten().tolist()))

    pruned = prune(model, samples, method=method, update_weights=method == "sparsegpt")
    assert_valid(model, pruned.mask)
    name = "model.layers.0.mlp.experts.down_proj"
    assert f"{name} (experts {str(starved)[1:-1]}): saw no token, so pruned by magnitude." in pruned.notes
    assert torch.equal(
        pruned.mask[name][starved], Pattern(2, 4).top(dense.get_parameter(name)[starved].abs())
    )
    assert torch.equal(model.model.layers[0].mlp.gate.weight, dense.model.layers[0].mlp.gate.weight)


@pytest.mark.parametrize("damping", [0.01, 0])
def test_a_singular_hessian(damping):
    model = tiny_model()
    model.model.layers[0].input_layernorm.weight[3] = 0
    pruned = prune(model, token_samples(np.full(8, 7), 8, None), update_weights=True, damping=damping)
    assert_valid(model, pruned.mask)
    assert max(layer.weight.abs().max() for layer in prunable_layers(model)) < 10
    note = "model.layers.0.self_attn.q_proj.weight: the Hessian needed a damping of 0.01."
    assert (note in pruned.notes) == (damping == 0)


@pytest.mark.parametrize("method", ["wanda", "sparsegpt"])
def test_statistics_that_are_not_finite_name_the_layer(method):
    model = tiny_model()
    model.model.layers[1].post_attention_layernorm.weight[0] = torch.nan
    with pytest.raises(UserError, match=r"input of model.layers.1.mlp.gate_proj.weight holds NaN"):
        prune(model, method=method)


def test_weights_that_are_not_finite_name_the_layer():
    model = tiny_model()
    model.get_parameter(DOWN)[3, 5] = torch.nan
    with pytest.raises(UserError, match=f"{DOWN} holds NaN"):
        prune(model, method="magnitude")


def test_a_float16_model_with_inputs_near_300():
    half = tiny_model(dtype=torch.float16)
    half.model.layers[0].input_layernorm.weight.fill_(300)
    single = copy.deepcopy(half).float()
    name = "model.layers.0.self_attn.v_proj.weight"
    masks = [prune(m, dtype=m.dtype, method="wanda", prune_only=[name]).mask[name] for m in (half, single)]
    assert (masks[0] == masks[1]).float().mean() > 0.995


@pytest.mark.parametrize("method", METHODS)
def test_zeros_that_were_already_there(method):
    model = tiny_model()
    model.get_parameter(DOWN)[0, :12] = torch.tensor([0, 0, 0, 0, 0, 0, 0, 5, 1, 1, 1, 1])
    again = copy.deepcopy(model)
    mask = prune(model, method=method).mask
    assert_valid(model, mask)
    assert mask[DOWN][0, :8].tolist() == [1, 1, 0, 0, 1, 0, 0, 1]
    assert mask.fingerprint() == prune(again, method=method).mask.fingerprint()

    prune(again, method=method, update_weights=method == "sparsegpt")
    assert all(torch.equal(a, b) for a, b in zip(model.parameters(), again.parameters(), strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom", "mixtral"])
@pytest.mark.parametrize("method", METHODS)
def test_the_gpu_gives_the_masks_of_the_cpu_and_the_model_stays_in_host_memory(family, method):
    model = tiny_model(family)
    mask = prune(model, device=torch.device("cuda"), method=method, update_weights=method == "sparsegpt").mask
    expected = prune(tiny_model(family), method=method).mask
    assert all(weight.device == CPU for weight in model.parameters())
    assert_valid(model, mask)
    assert np.mean([(mask[name] == expected[name]).float().mean() for name in mask.names]) > 0.97
