import copy
from pathlib import Path

import pytest
import torch

from maskllm import UserError
from maskllm.masks import Mask, difference, load_mask
from maskllm.masks.layer_mask import LayerMask
from maskllm.model.layers import prunable_layers
from maskllm.model.loading import empty_model
from maskllm.model.patterns import Pattern
from support.masks import make_mask, same_bits
from support.models import tiny_model

FIXTURES = Path(__file__).parents[2] / "fixtures"
Q = "model.layers.0.self_attn.q_proj.weight"


def test_apply_zeroes_the_pruned_weights_and_nothing_else():
    model = tiny_model()
    before, mask = copy.deepcopy(model.state_dict()), make_mask(model, keep_dense=["down_proj"])
    mask.apply(model)
    for name, weight in model.state_dict().items():
        expected = torch.where(mask[name], before[name], 0.0) if name in mask else before[name]
        assert torch.equal(weight.view(torch.int32), expected.view(torch.int32))  # so no -0.0 either
    assert len(mask.names) == 12


@pytest.mark.parametrize("made_in", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("used_in", [torch.float32, torch.bfloat16, torch.float16])
def test_a_mask_knows_its_model_in_any_dtype_and_refuses_a_fine_tune(made_in, used_in):
    mask, model = make_mask(tiny_model().to(made_in)), tiny_model().to(used_in)
    mask.apply(model)
    mask.apply(model)  # and knows it once it is masked
    tuned = tiny_model()
    tuned.get_parameter(Q).add_(torch.randn(64, 64), alpha=0.02 * 0.02)
    with pytest.raises(UserError, match=f"other weights in {Q}"):
        mask.apply(tuned.to(used_in))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"seed": 1}, "other weights"),
        ("llama", {"intermediate_size": 96}, r"\[128, 64\] in the mask but \[96, 64\] here"),
        ("llama", {"num_hidden_layers": 1}, "no prunable layer model.layers.1"),
        ("gpt2", {}, "no prunable layer"),
    ],
)
def test_another_model_is_refused_and_left_untouched(family, changes, message):
    model = tiny_model(family, **changes)
    with pytest.raises(UserError, match=message):
        make_mask(tiny_model()).apply(model)
    assert all(layer.weight.all() for layer in prunable_layers(model))


def test_a_model_pruned_by_another_mask_is_another_model():
    model = tiny_model()
    first, second = make_mask(model), make_mask(model, seed=1)
    first.apply(model)
    with pytest.raises(UserError, match="other weights"):
        second.apply(model)


def test_a_mask_with_changed_weights_is_a_prior_but_not_a_model(tmp_path):
    updated = tiny_model()
    updated.get_parameter(Q).mul_(1.1)
    make_mask(tiny_model()).bound_to(updated, weights_changed=True).save(tmp_path / "mask.safetensors")
    mask, dense = load_mask(tmp_path), tiny_model()
    assert len(mask.layers(dense)) == 14
    with pytest.raises(UserError, match="does not stand alone"):
        mask.apply(dense)
    mask.apply(updated)
    mask.bound_to(dense).apply(dense)


def test_shapes_can_be_checked_without_weights():
    model = tiny_model()
    assert [layer.name for layer in make_mask(model).layers(empty_model(model.config))] == make_mask(
        model
    ).names


def test_groups_must_run_along_the_inputs():
    layer = next(x for x in prunable_layers(tiny_model("gpt2")) if x.name.endswith("attn.c_proj.weight"))
    along_rows = torch.tensor([True, True, False, False]).repeat(64, 16)
    mask = Mask(Pattern(2, 4), "test", "tiny")
    with pytest.raises(ValueError, match="not 2:4"):
        mask.add(layer, along_rows)
    mask.add(layer, along_rows.T)
    assert torch.equal(mask[layer.name], along_rows.T)


def test_equal_masks_are_equal_files(tmp_path):
    for name in "ab":
        make_mask(tiny_model()).save(tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert make_mask(tiny_model()).fingerprint() != make_mask(tiny_model(), seed=1).fingerprint()


def test_version_1_still_opens_and_knows_its_model():
    model = tiny_model(num_hidden_layers=1)
    model.get_parameter(Q).copy_(torch.arange(1.0, 4097).view(64, 64))
    mask = load_mask(FIXTURES / "mask-v1.safetensors")
    assert (str(mask.pattern), mask.method, mask.model, mask.names) == ("2:4", "magnitude", "tiny", [Q])
    mask.apply(model)
    assert model.get_parameter(Q)[0, :8].tolist() == [0, 0, 3, 4, 0, 0, 7, 8]
    with pytest.raises(UserError, match="other weights"):
        mask.apply(tiny_model())


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_difference_counts_groups_along_the_inputs(family):
    model = tiny_model(family)
    a, b = make_mask(model), make_mask(model, seed=1)
    shares = difference(a, b)
    for layer in prunable_layers(model):
        groups = [layer.inputs_last(mask[layer.name]).reshape(-1, 4).tolist() for mask in (a, b)]
        assert shares[layer.name] == sum(x != y for x, y in zip(*groups, strict=True)) / len(groups[0])
    assert set(difference(a, a).values()) == {0}
    assert not same_bits(a, b)


def test_difference_of_unlike_masks():
    model = tiny_model()
    a = make_mask(model)
    assert difference(a, make_mask(model, keep_dense=["q_proj"]))[Q] == 1
    loose = make_mask(model, "unstructured")
    assert difference(a, loose)[Q] == (a[Q] != loose[Q]).float().mean()
    with pytest.raises(UserError, match="no layer in common"):
        difference(a, make_mask(tiny_model("gpt2")))
    with pytest.raises(UserError, match="masks of the same model"):
        difference(a, make_mask(tiny_model(intermediate_size=96)))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3, 4), (5, 7, 12)])
def test_a_mask_unpacks_on_a_gpu_to_what_was_packed(shape):
    keep = torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.5
    assert torch.equal(LayerMask.of(keep).keep("cuda").cpu(), keep)
