from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskllm.inference.vllm_settings import server_graphs
from support.architectures import tiny_config

LLAMA = tiny_config("llama")


@given(st.integers(1, 4096))
def test_a_full_batch_has_its_own_graph_and_no_step_is_padded_by_much(running):
    sizes = server_graphs(LLAMA, running, hopper=False)["cudagraph_capture_sizes"]
    assert (sizes[0], sizes[-1], running in sizes) == (1, 2048, running <= 2048)
    assert all(0 < after - size <= max(8, size / 8) for size, after in pairwise(sizes))


@pytest.mark.parametrize(
    ("name", "changes", "whole"),
    [
        ("llama", {}, True),
        ("qwen2", {}, True),
        ("qwen3_moe", {}, True),
        ("mistral", {"sliding_window": None}, True),
        ("mistral", {"sliding_window": 64}, False),
        ("gemma3", {}, False),
        ("llama4_text", {}, False),  # vLLM would refuse to start
        ("deepseek_v3", {}, False),
        ("qwen3_next", {}, False),
    ],
)
def test_attention_is_inside_the_graphs_only_where_it_is_plain_and_on_hopper(name, changes, whole):
    config = tiny_config(name, **changes)
    assert server_graphs(config, 64, hopper=True).get("cudagraph_mode") == ("FULL" if whole else None)
    assert "cudagraph_mode" not in server_graphs(config, 64, hopper=False)
