import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_jobs.cluster.resources import Request, shortfall

GPU_NODE = {"CPU": 32, "GPU": 3}


@pytest.mark.parametrize(
    ("request_", "nodes", "words"),
    [
        (
            Request(4, 1, False),
            [{"CPU": 2}],
            ["4 workers", "1 node with 2 CPUs", "--workers 2", "worker 0.5"],
        ),
        (Request(1, 1, True), [{"CPU": 2}], ["1 GPU", "2 CPUs and no GPU", "--device cpu"]),
        (
            Request(1, 2, False),
            [{"CPU": 1}] * 2,
            ["with 2 CPUs", "2 nodes with 1 CPU", "--cpus-per-worker 1"],
        ),
        (Request(6, 1, True, together=2), [{}, GPU_NODE, GPU_NODE], ["groups of 2", "--workers 2"]),
        (Request(4, 1, True, together=4), [GPU_NODE] * 2, ["groups of 4", "--tensor-parallel 1 --workers 1"]),
    ],
)
def test_a_refusal_says_what_was_asked_what_exists_and_what_would_fit(request_, nodes, words):
    message = shortfall(request_, nodes)
    assert all(word in message for word in words), message


def fits_one_by_one(request, nodes):
    free = [dict(node) for node in nodes]
    group = {name: amount * request.together for name, amount in request.per_worker.items()}
    for _ in range(request.workers // request.together):
        host = next((node for node in free if all(node[name] >= group[name] for name in group)), None)
        if host is None:
            return False
        for name in group:
            host[name] -= group[name]
    return True


@given(
    st.lists(
        st.fixed_dictionaries({"CPU": st.integers(0, 8), "GPU": st.integers(0, 4)}), min_size=1, max_size=4
    ),
    st.integers(1, 4),
    st.integers(1, 4),
    st.sampled_from([0.25, 1, 3]),
    st.booleans(),
)
def test_exactly_what_cannot_fit_is_refused_and_each_fix_fits(nodes, groups, together, cpus, gpu):
    request = Request(groups * together, cpus, gpu, together)
    message = shortfall(request, nodes) or ""
    assert bool(message) != fits_one_by_one(request, nodes)
    if fix := re.search(r"(--tensor-parallel 1 )?--workers (\d+)", message):
        assert fits_one_by_one(Request(int(fix[2]), cpus, gpu, 1 if fix[1] else together), nodes)
    if fix := re.search(r"--cpus-per-worker ([\d.]+)", message):
        assert fits_one_by_one(Request(request.workers, float(fix[1]), gpu, together), nodes)
