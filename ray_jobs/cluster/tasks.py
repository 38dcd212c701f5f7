"""One piece of model work as a Ray task, which the driver follows as if it ran at home."""

import logging
from collections.abc import Callable
from contextlib import redirect_stderr, suppress
from typing import Any, TypeVar, cast

import ray
from ray.exceptions import NodeDiedError, TaskPlacementGroupRemoved, WorkerCrashedError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from maskllm.errors import UserError
from ray_jobs.cluster import resources
from ray_jobs.cluster.relay import Relay

T = TypeVar("T")
log = logging.getLogger(__name__)

_ATTEMPTS = 3


def run(function: Callable[..., T], *args: Any, gpu: bool | None = None, wait: float = 0) -> T:
    """Run the task, again on another node if its own dies. A `UserError` in it is raised here as it was.

    With `gpu=None` it takes a GPU if the cluster has any. `wait` is how many seconds an autoscaler is given.
    """
    gpu = resources.total("GPU") > 0 if gpu is None else gpu
    # It takes a node's cores, or one GPU's share of them, up to the number that torch still gains from.
    nodes = [node for node in resources.nodes().values() if node.get("GPU") or not gpu]
    cores = max((node.get("CPU", 0) // (node["GPU"] if gpu else 1) for node in nodes), default=1)
    request = resources.Request(workers=1, cpus=max(1, min(cores, 8)), gpu=gpu)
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


def on_each_node(check: Callable[[], T]) -> dict[str, T]:
    """The answer of each node that can take work to a quick check, by its id. The first refusal is raised."""
    probe = ray.remote(num_cpus=0)(lambda: _caught(check))
    ids = [node for node, has in resources.nodes().items() if has.get("CPU")]
    pending = {probe.options(label_selector={"ray.io/node-id": node}).remote(): node for node in ids}
    answers = {}
    for answer in ray.wait(list(pending), num_returns=len(pending), timeout=120)[0] if pending else []:
        with suppress(NodeDiedError):
            if isinstance(result := ray.get(answer), UserError):
                raise result
            answers[pending[answer]] = result
    return answers


def _call(relay: Relay, function: Callable[..., T], args: tuple[Any, ...]) -> T | UserError:
    with relay.forwarding(), redirect_stderr(relay.stderr()):
        return _caught(lambda: function(*args))


def _caught(function: Callable[[], T]) -> T | UserError:
    try:
        return function()
    except UserError as error:
        return error  # raised, it would reach the driver with a traceback in its message
