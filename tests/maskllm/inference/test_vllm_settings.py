from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from maskllm.inference.vllm_settings import server_graphs


@given(st.integers(1, 4096))
def test_a_full_batch_has_its_own_graph_and_no_step_is_padded_by_much(running):
    sizes = server_graphs(running)["cudagraph_capture_sizes"]
    assert (sizes[0], sizes[-1], running in sizes) == (1, 2048, running <= 2048)
    assert all(0 < after - size <= max(8, size / 8) for size, after in pairwise(sizes))
