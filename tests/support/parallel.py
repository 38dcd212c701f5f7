"""A pytest plugin that deals the tests out to pytest-xdist's workers. The Makefile shows how to use it."""

import psutil
import pytest

WORKER_BYTES = 6 << 30  # with the Ray and vLLM that it starts


def pytest_xdist_auto_num_workers():
    """One for each core that we may use, as far as the memory goes."""
    cores = len(psutil.Process().cpu_affinity()) if psutil.LINUX else psutil.cpu_count()
    return max(1, min(cores, psutil.virtual_memory().total // WORKER_BYTES))


def group_of(item):
    """The tests of one file, or of one running server, share fixtures and so go to one worker."""
    if "started_server" in item.fixturenames:
        return f"server-{item.callspec.params['engine']}"
    return item.nodeid.partition("::")[0]


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.xdist_group(group_of(item)))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Groups that start Ray take minutes each. The many short ones go last, so the workers end together."""
    slow = {group_of(item) for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (group_of(item) not in slow, item.nodeid.startswith("tests/maskllm/")))
