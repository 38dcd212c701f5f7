import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskllm import UserError
from maskllm.evaluation.windows import sliding_windows


@given(st.integers(0, 200), st.integers(2, 40), st.data())
def test_every_token_but_the_first_is_scored_once(n_tokens, window, data):
    stride = data.draw(st.none() | st.integers(1, window))
    windows = sliding_windows(n_tokens, window, stride)
    assert [place for w in windows for place in range(w.first, w.end)] == list(range(1, n_tokens))
    assert all(w.start < w.first < w.end <= w.start + window for w in windows)
    context = window - min(stride or window, window - 1)
    assert all(w.first - w.start == context for w in windows[1:])


@pytest.mark.parametrize(("window", "stride"), [(1, None), (8, 0), (8, 9)])
def test_impossible_windows_are_refused(window, stride):
    with pytest.raises(UserError):
        sliding_windows(100, window, stride)
