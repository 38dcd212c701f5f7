import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from maskllm.model.attention_masks import VisibleSpans, as_spans

ROWS = st.lists(st.text("01", min_size=4, max_size=4), min_size=8, max_size=8)
RUNS = st.lists(
    st.from_regex("0*1*0*", fullmatch=True).map(lambda x: x[:4].ljust(4, "0")), min_size=8, max_size=8
)


@given(ROWS | RUNS, st.sampled_from([torch.bool, torch.bfloat16, torch.float32]))
def test_a_mask_becomes_spans_if_each_row_is_one_run_and_comes_back_the_same(rows, dtype):
    mask = torch.tensor([[place == "1" for place in row] for row in rows]).view(2, 1, 4, 4)
    if dtype != torch.bool:
        mask = (~mask).to(dtype) * torch.finfo(dtype).min
    if any("0" in row.strip("0") for row in rows):
        assert as_spans(mask) is mask
    else:
        spans = as_spans(mask)
        assert isinstance(spans, VisibleSpans) and spans.shape == mask.shape
        torch.testing.assert_close(spans.mask(mask.device), mask, rtol=0, atol=0)


@pytest.mark.parametrize(
    "value",
    [None, torch.tensor(1.0), torch.arange(16.0).view(1, 1, 4, 4), torch.zeros(1, 1, 4, 4, dtype=torch.long)],
    ids=["none", "scalar", "bias", "integers"],
)
def test_other_arguments_are_left_alone(value):
    assert as_spans(value) is value
