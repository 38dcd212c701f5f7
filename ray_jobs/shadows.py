"""Keeping a user's serve.py, maskllm.py or ray_jobs.py from being imported in place of our packages."""

import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]


def in_own_folder() -> bool:
    """Whether the working folder holds these very packages, as a clone does."""
    return Path.cwd() == _ROOT


def leave_out_working_folder() -> None:
    """`python -m` puts it first on the path, which the `maskllm` command does not."""
    if not in_own_folder():
        sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path.cwd()]


def inherited_shadow() -> str | None:
    """A file that Ray's workers would import, since `ray job submit` puts its folder in PYTHONPATH."""
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    if in_own_folder() or all(Path(entry).resolve() != Path.cwd() for entry in inherited):
        return None
    found = (PathFinder.find_spec(name, [os.getcwd()]) for name in ("maskllm", "ray_jobs", "serve"))
    return next((spec.origin for spec in found if spec and spec.origin), None)
