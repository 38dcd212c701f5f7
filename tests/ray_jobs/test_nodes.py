import pytest

from ray_jobs.cluster.nodes import Node, differences

READY = Node(
    "a", "192.0.2.1", 8, dict.fromkeys(["torch", "transformers", "deepspeed"], "2.1"), "13.0", "13.1"
)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"driver_cuda": "12.8"}, "runs CUDA 12.8, and its torch needs 13.0"),
        ({"driver_cuda": None}, "no NVIDIA driver"),
        ({"torch_cuda": None}, "torch for CPUs"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_named(changes, cause):
    assert cause in READY._replace(**changes).gpu_fault()
    assert READY.gpu_fault() is READY._replace(gpus=0, **changes).gpu_fault() is None


def test_versions_that_differ_are_named_and_builds_are_not():
    def beside(torch):
        return differences([READY, READY._replace(host="b", versions=READY.versions | {"torch": torch})])

    (message,) = beside("2.2")
    assert "torch: 2.1 on a (192.0.2.1), 2.2 on b" in message and not beside("2.1+cpu")
