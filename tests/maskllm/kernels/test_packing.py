import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from maskllm.config.export import FORMATS, FormatOptions
from maskllm.errors import UserError
from maskllm.kernels.sparse_linear.packing import check_packed, pack, unpack
from maskllm.model.weight_format import INT4, WEIGHT_FORMATS, weight_format
from support.sparse import random_keep


def test_every_group_is_stored_as_documented():
    for keep in itertools.product([False, True], repeat=4):
        weight, mask = torch.arange(1.0, 9.0)[None], torch.tensor([[*keep, False, True, False, True]])
        if sum(keep) > 2:
            with pytest.raises(UserError, match="not 2:4"):
                pack(weight, mask)
            continue
        values, meta, *_ = pack(weight, mask)
        places = sorted(sorted(range(4), key=lambda place: not keep[place])[:2])
        assert meta.tolist() == [[places[0] | places[1] << 2 | 1 << 4 | 3 << 6]]
        assert values.tolist() == [[*((place + 1) * keep[place] for place in places), 6, 8]]


@given(st.integers(0, 9), st.integers(1, 9), st.sampled_from([torch.bfloat16, torch.float16]))
def test_any_bits_unpack_unchanged(rows, octets, dtype):
    torch.manual_seed(rows)
    bits = torch.randint(-(2**15), 2**15, (rows, 8 * octets), dtype=torch.int16)
    bits[bits.view(dtype).isnan()] = -(2**15)  # negative zero
    keep = random_keep(*bits.shape)
    packed = pack(bits.view(dtype), keep)
    assert torch.equal(unpack(packed).view(torch.int16), bits * keep)
    assert (packed.values.nbytes + packed.meta.nbytes) * 16 == bits.nbytes * 9


@given(
    st.sampled_from(list(WEIGHT_FORMATS.values())),
    st.integers(1, 20),
    st.integers(-22, 11),
    st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
)
def test_a_file_holds_exactly_what_the_format_rounds_to(format, octets, exponent, dtype):
    torch.manual_seed(0)
    keep = random_keep(4, 8 * octets)
    weight = (torch.randn(keep.shape) * torch.tensor([[1], [0.3], [0.01], [0]]) * 2.0**exponent).to(dtype)
    rounded = format.round(weight * keep)
    for source in weight, rounded:
        check_packed("layer", packed := pack(source, keep, format))
        assert torch.equal(unpack(packed), rounded)


def test_int4_is_stored_as_documented():
    packed = pack(torch.tensor([[4.0, 1, 0, 0, -2, 0, 0.5, 0]]), format=INT4)
    assert packed.scale.tolist() == [[-0.5]]
    assert packed.values.tolist() == [[0 | 6 << 4, 12 | 7 << 4]]  # the codes -8, -2, 4 and -1, plus 8
    whole = pack(torch.zeros(2, 128, dtype=torch.bfloat16), format=INT4)
    assert 8 * sum(part.nbytes for part in whole[:3]) / 256 == INT4.bits_per_weight == 3.25


@pytest.mark.parametrize("name", FORMATS)
def test_the_options_know_which_formats_round(name):
    assert FormatOptions(format=name).rounds_sparse == weight_format(name).rounds


@pytest.mark.parametrize("format", [format for format in WEIGHT_FORMATS.values() if format.rounds])
@pytest.mark.parametrize("factor", [0, 1.01, torch.nan, 2.0**40])
def test_scales_that_the_kernels_would_get_wrong_are_refused(format, factor):
    packed = pack(torch.ones(2, 8), random_keep(2, 8), format)
    with pytest.raises(UserError, match="has scales"):
        check_packed("layer", packed._replace(scale=packed.scale * factor))


def test_zeros_alone_are_enough_to_pack():
    weight = torch.tensor([[0.0, 0, 0, 0, 0, 0, 0, 5], [1, 0, 0, 0, 0, 2, 3, 0]])
    check_packed("layer", pack(weight))
    assert torch.equal(unpack(pack(weight)), weight)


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
        weight = pack(torch.zeros(1, 8))._replace(meta=torch.tensor([[byte]], dtype=torch.uint8))
        if byte & 15 in valid and byte >> 4 in valid:
            check_packed("layer", weight)
        else:
            with pytest.raises(UserError, match="damaged"):
                check_packed("layer", weight)
