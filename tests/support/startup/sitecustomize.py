"""Shortens the start of every Python process in the tests. conftest.py puts this folder on PYTHONPATH.

Much of the tests' time goes into importing torch, transformers and vLLM in new processes.
"""

import atexit
import gc
import sys
from importlib.machinery import PathFinder

# These libraries import the others wherever they find them, for features that nothing here uses.
DOES_WITHOUT = {"requests": {"chardet"}, "transformers": {"scipy", "sklearn"}, "vllm": {"scipy"}}
OPTIONAL = set().union(*DOES_WITHOUT.values())


class Finder(PathFinder):
    """Hides an optional library from those that do without it. All other code still finds it."""

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name in OPTIONAL and name in DOES_WITHOUT.get(importer(), ()):
            return None
        return super().find_spec(name, path, target)


def importer():
    frame = sys._getframe(2)
    while (package := frame.f_globals.get("__name__", "").partition(".")[0]) == "importlib":
        frame = frame.f_back
    return package


sys.meta_path[:] = [Finder if finder is PathFinder else finder for finder in sys.meta_path]
# Imports make millions of objects and little garbage, so collect rarely, and not at exit.
gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
