"""A pytest plugin that deals the tests out to pytest-xdist's workers. The Makefile shows how to use it.

Tests with Ray wait for much of their time, and yet two of them on one core start so slowly that Ray gives up.
So each core has one worker, and one spare worker fills the waits with the library's tests, at a low priority.
"""

import os

import psutil
import pytest
from xdist.scheduler import LoadGroupScheduling

WORKER_BYTES = 6 << 30  # with the Ray and vLLM that it starts
LIBRARY = "tests/maskllm/"


def cores():
    """Those that we may use, as far as the memory goes."""
    allowed = len(psutil.Process().cpu_affinity()) if psutil.LINUX else psutil.cpu_count()
    return max(1, min(allowed, psutil.virtual_memory().total // WORKER_BYTES))


def is_spare(worker):
    return worker == f"gw{cores()}"


@pytest.hookimpl(tryfirst=True)
def pytest_xdist_auto_num_workers(config):
    return cores() + (config.option.markexpr != "not slow")  # the quick tests do not wait


def pytest_configure():
    if is_spare(os.environ.get("PYTEST_XDIST_WORKER")):
        os.nice(5)


class Scheduling(LoadGroupScheduling):
    def _assign_work_unit(self, node):
        if is_spare(node.gateway.id) and len(self.nodes) > 1:
            if not (group := next((name for name in self.workqueue if name.startswith(LIBRARY)), None)):
                return node.shutdown()
            self.workqueue.move_to_end(group, last=False)
        return super()._assign_work_unit(node)


def pytest_xdist_make_scheduler(config, log):
    return Scheduling(config, log)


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
    items.sort(key=lambda item: (group_of(item) not in slow, item.nodeid.startswith(LIBRARY)))
