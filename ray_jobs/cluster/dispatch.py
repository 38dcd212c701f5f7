"""Running a command that needs no Ray: in this process, or as one task where a cluster is given."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from maskllm.config import Config
from maskllm.io.storage import Location
from maskllm.model.layer_names import expand_lists
from ray_jobs.cluster import connection

T = TypeVar("T")


def dispatch(work: Callable[[Config], T], config: Config) -> T:
    """A cluster's head has no GPU and little memory, so there the work goes to a worker."""
    if not connection.is_given(config):
        return work(config)
    config = replace(
        config,
        out=config.out and str(Location(config.out)),
        keep_dense=tuple(expand_lists(config.keep_dense)),
        prune_only=tuple(expand_lists(config.prune_only)),
    )
    with connection.connect(config):
        from ray_jobs.cluster import tasks

        gpu = {"cuda": True, "cpu": False}.get(config.device)
        return tasks.run(partial(_in_folder, os.getcwd(), work, config), gpu=gpu)


def _in_folder(folder: str, work: Callable[[Config], T], config: Config) -> T:
    """Relative paths mean what they meant to the user, on a node that has their folder."""
    with contextlib.chdir(folder if os.path.isdir(folder) else "."):
        return work(config)
