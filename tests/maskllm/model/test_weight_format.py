import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from maskllm.config.export import FORMATS, PACKED_FORMATS, FormatOptions
from maskllm.errors import UserError
from maskllm.model.weight_format import (
    FP8,
    INT4,
    WEIGHT_FORMATS,
    fp8_scales,
    round_activations,
    weight_format,
)

E4M3 = torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()


def weights(exponent, inputs=200):
    torch.manual_seed(0)
    return torch.randn(4, inputs) * torch.tensor([[1], [0.3], [0.01], [0]]) * 2.0**exponent


def test_every_format_option_has_a_description():
    assert tuple(WEIGHT_FORMATS) == PACKED_FORMATS
    assert [weight_format(name).bits_per_weight for name in FORMATS] == [9, 9, 5, 5, 3.25, 9]
    with pytest.raises(UserError, match="needs a packed --format"):
        FormatOptions(fp8_head=True)


@given(st.sampled_from([FP8, INT4]), st.integers(-24, 11))
def test_a_weight_becomes_the_nearest_on_its_grid_which_every_dtype_holds_exactly(format, exponent):
    weight = weights(exponent)
    rounded, codes = format.round(weight), E4M3 if format is FP8 else torch.arange(-8.0, 8)
    scales = format.scales(weight).repeat_interleave(format.group or 200, 1)[:, :200]
    nearest = (weight[..., None] - scales[..., None] * codes).abs().amin(-1)
    assert torch.equal((rounded - weight).abs(), nearest)
    for dtype in torch.bfloat16, torch.float16, torch.float32:
        assert torch.equal(format.round(rounded.to(dtype)).float(), rounded)


@pytest.mark.parametrize("format", [FP8, INT4], ids=lambda format: format.name)
@pytest.mark.parametrize("shape", [(37, 128), (3, 5, 128), (1, 1024)])
def test_rounding_a_few_rows_at_a_time_changes_nothing(format, shape, monkeypatch):
    weight = (
        torch.randn(*shape[:-2], *shape[:-3:-1], generator=torch.Generator().manual_seed(0)).bfloat16().mT
    )
    whole = format.round(weight)
    monkeypatch.setattr("maskllm.model.weight_format.CPU_VALUES", 500)
    assert torch.equal(format.round(weight), whole) and not torch.equal(whole, weight)


def test_an_int4_group_spends_its_extra_code_on_its_largest_weight():
    groups = weights(0, 640)[:3].view(-1, 64)
    peaks = groups.gather(1, groups.abs().argmax(1, keepdim=True))
    torch.testing.assert_close(INT4.scales(groups), peaks / -8, rtol=2**-5, atol=0)


@pytest.mark.parametrize("largest", [1e-9, 0.3, 224, 224.001, 448, 448.001, 6e4])
def test_an_fp8_scale_is_the_smallest_power_of_two_that_fits(largest):
    assert fp8_scales(torch.tensor([0, -largest])) == 2 ** math.ceil(math.log2(largest / 448))


def test_a_token_is_rounded_whatever_its_neighbours_hold_and_gradients_pass():
    x = weights(0).requires_grad_()
    rounded = round_activations(x)
    assert torch.equal(rounded[2], round_activations(x[2])) and not torch.equal(rounded, x)
    torch.testing.assert_close(rounded, x, rtol=2**-4, atol=1e-5)
    assert torch.autograd.grad(rounded.sum(), x)[0].eq(1).all()
