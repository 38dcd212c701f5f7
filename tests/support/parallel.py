"""A pytest plugin that deals the tests out to pytest-xdist's workers. `.ci/run` shows how to use it."""

import pytest


def pytest_itemcollected(item):
    """The tests of one file, or of one running server, share fixtures and so go to one worker."""
    if "started_server" in item.fixturenames:
        group = f"server-{item.callspec.params['engine']}"
    else:
        group = item.nodeid.partition("::")[0]
    item.add_marker(pytest.mark.xdist_group(group))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Groups that start Ray take minutes each. The many short ones go last, so the workers end together."""
    items.sort(key=lambda item: item.nodeid.startswith("tests/maskllm/"))
