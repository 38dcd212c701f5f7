"""One piece of model work as a Ray task, which the driver follows as if it ran at home."""

import logging
from collections.abc import Callable
from contextlib import redirect_stderr
from typing import Any, TypeVar, cast

import ray
from ray.exceptions import NodeDiedError, TaskPlacementGroupRemoved, WorkerCrashedError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from maskllm.errors import UserError
from ray_jobs import resources
from ray_jobs.relay import Relay

T = TypeVar("T")
log = logging.getLogger(__name__)

_ATTEMPTS = 3


def run(function: Callable[..., T], args: tuple[Any, ...], *, gpu: bool, wait: float) -> T:
    """Run the task, again on another node if its own dies. A `UserError` in it is raised here as it was."""
    # Work on CPUs takes the cores of the largest node, up to the number that torch still gains from.
    largest = max(node.get("CPU", 0) for node in resources.nodes().values())
    request = resources.Request(workers=1, cpus=1 if gpu else max(1, min(largest, 8)), gpu=gpu)
    relay = Relay()
    for attempt in range(1, _ATTEMPTS + 1):
        with resources.reserve(request, wait) as group:
            # max_calls=1 ends the process with the task, which gives the model's memory back.
            task: Any = ray.remote(max_calls=1)(_call).options(
                num_cpus=request.cpus,
                num_gpus=int(gpu),
                max_retries=0,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group),
            )
            pending = task.remote(relay, function, args)
            while not ray.wait([pending], timeout=0.25)[0]:
                relay.receive()
            relay.receive()
            try:
                result = ray.get(pending)
            except (NodeDiedError, TaskPlacementGroupRemoved, WorkerCrashedError) as error:
                log.warning("The task died (attempt %d of %d): %s", attempt, _ATTEMPTS, error)
                continue
        if isinstance(result, UserError):
            raise result
        return cast(T, result)
    raise UserError(
        f"The task died {_ATTEMPTS} times, most likely for lack of memory. Give its node more, then run the "
        "same command again."
    )


def _call(relay: Relay, function: Callable[..., T], args: tuple[Any, ...]) -> T | UserError:
    with relay.forwarding(), redirect_stderr(relay.stderr()):
        try:
            return function(*args)
        except UserError as error:
            return error  # raised, it would reach the driver with a traceback in its message
