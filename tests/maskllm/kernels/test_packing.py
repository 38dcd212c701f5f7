import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from maskllm.errors import UserError
from maskllm.kernels.fp8 import from_fp8, row_scales, to_fp8, valid_scales
from maskllm.kernels.packing import check_packed, pack, unpack
from support.sparse import random_keep


def test_every_group_is_stored_as_documented():
    for keep in itertools.product([False, True], repeat=4):
        weight, mask = torch.arange(1.0, 9.0)[None], torch.tensor([[*keep, False, True, False, True]])
        if sum(keep) > 2:
            with pytest.raises(UserError, match="not 2:4"):
                pack(weight, mask)
            continue
        values, meta = pack(weight, mask)
        places = sorted(sorted(range(4), key=lambda place: not keep[place])[:2])
        assert meta.tolist() == [[places[0] | places[1] << 2 | 1 << 4 | 3 << 6]]
        assert values.tolist() == [[*((place + 1) * keep[place] for place in places), 6, 8]]


@given(st.integers(0, 9), st.integers(1, 9), st.sampled_from([torch.bfloat16, torch.float16]))
def test_any_bits_unpack_unchanged(rows, octets, dtype):
    torch.manual_seed(rows)
    bits = torch.randint(-(2**15), 2**15, (rows, 8 * octets), dtype=torch.int16)
    bits[bits.view(dtype).isnan()] = -(2**15)  # negative zero
    keep = random_keep(*bits.shape)
    values, meta = pack(bits.view(dtype), keep)
    assert torch.equal(unpack(values, meta).view(torch.int16), bits * keep)
    assert (values.nbytes + meta.nbytes) * 16 == bits.nbytes * 9


@given(st.integers(-20, 13), st.sampled_from([torch.bfloat16, torch.float16, torch.float32]))
def test_fp8_keeps_3_bits_of_mantissa_and_is_exact_in_every_dtype(exponent, dtype):
    torch.manual_seed(0)
    values = (torch.randn(4, 64) * torch.tensor([[1], [0.3], [0.01], [0]]) * 2.0**exponent).to(dtype)
    scale = row_scales(values)
    assert valid_scales(scale) and not valid_scales(scale * 0) and not valid_scales(scale * 1.5)
    small = to_fp8(values, scale)
    rounded = from_fp8(small, scale.float())
    step_near_zero = max(values.abs().max().item() / 224, 2**-15) / 2**9
    torch.testing.assert_close(rounded, values.float(), rtol=2**-4, atol=step_near_zero / 2)
    assert all(
        torch.equal(from_fp8(small, scale.to(d)).float(), rounded) for d in (torch.half, torch.bfloat16)
    )


def test_zeros_alone_are_enough_to_pack():
    weight = torch.tensor([[0.0, 0, 0, 0, 0, 0, 0, 5], [1, 0, 0, 0, 0, 2, 3, 0]])
    values, meta = pack(weight)
    check_packed("layer", values, meta, 2, 8)
    assert torch.equal(unpack(values, meta), weight)


@pytest.mark.parametrize(
    ("weight", "keep", "message"),
    [
        (torch.ones(4, 8), None, "not 2:4"),
        (torch.zeros(4, 12), None, "multiple of 8"),
        (torch.zeros(2, 4, 8), None, "matrix"),
        (torch.zeros(4, 8), torch.zeros(8, 4), "does not fit"),
    ],
)
def test_what_cannot_be_packed_is_refused(weight, keep, message):
    with pytest.raises(UserError, match=message):
        pack(weight, keep)


def test_only_the_six_patterns_are_valid_places():
    valid = {a | b << 2 for a, b in itertools.combinations(range(4), 2)}
    for byte in range(256):
        pair = torch.zeros(1, 4), torch.tensor([[byte]], dtype=torch.uint8)
        if byte & 15 in valid and byte >> 4 in valid:
            check_packed("layer", *pair, 1, 8)
        else:
            with pytest.raises(UserError, match="damaged"):
                check_packed("layer", *pair, 1, 8)
