import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from maskllm import UserError
from maskllm.model.patterns import Pattern, parse_pattern


def test_table_has_the_published_order():
    rows = ["".join(str(int(bit)) for bit in row) for row in Pattern(2, 4).table()]
    assert rows == ["1100", "1010", "1001", "0110", "0101", "0011"]
    assert torch.equal(Pattern(1, 4).table(), torch.eye(4, dtype=torch.bool))


def test_parsing():
    assert parse_pattern(" 4 : 8") == Pattern(4, 8) and str(Pattern(4, 8)) == "4:8"
    assert parse_pattern("Unstructured") is None


@pytest.mark.parametrize("text", ["", "124", "2/4", "4:2", "0:4", "4:4", "16:32", "2:4:8", "-1:4"])
def test_bad_patterns_are_refused(text):
    with pytest.raises(UserError, match="2:4"):
        parse_pattern(text)


@given(st.sampled_from(["2:4", "1:4", "4:8", "2:6"]), st.lists(st.integers(0, 3), min_size=24, max_size=24))
def test_top_keeps_the_largest_and_the_earliest_on_a_tie(text, values):
    pattern = Pattern.parse(text)
    keep = pattern.top(torch.tensor(values, dtype=torch.bfloat16))
    groups = [range(start, start + pattern.group) for start in range(0, 24, pattern.group)]
    expected = [i for group in groups for i in sorted(group, key=lambda i: -values[i])[: pattern.kept]]
    assert keep.nonzero().flatten().tolist() == sorted(expected)


def test_holds_accepts_extra_zeros_but_no_group_across_rows():
    assert Pattern(2, 4).holds(torch.tensor([[0, 0, 0, 0, 0, 0, 0, 5, 1, 0, 1, 0]]))
    assert not Pattern(2, 4).holds(torch.tensor([[0, 0, 0, 0, 1, 1, 1, 0]]))
    assert not Pattern(2, 4).holds(torch.zeros(2, 6))
