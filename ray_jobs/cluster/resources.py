"""Finding room on the cluster, or saying at once why there is none. Ray itself would wait for ever."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import ray
from ray.util.placement_group import PlacementGroup

from maskllm.errors import UserError

log = logging.getLogger(__name__)

# Room that exists may be in use for a moment, by the previous stage or by workers that are ending.
BUSY_SECONDS = 60


@dataclass(frozen=True)
class Request:
    """`workers` processes of the same size, in groups of `together` that must share a node."""

    workers: int
    cpus: float
    gpu: bool
    together: int = 1

    @property
    def per_worker(self) -> dict[str, float]:
        return {"CPU": self.cpus, "GPU": 1} if self.gpu else {"CPU": self.cpus}

    def room(self, node: dict[str, float]) -> int:
        """How many of these workers a node with those resources can hold, groups aside."""
        return min(math.floor(node.get(name, 0) / amount + 1e-6) for name, amount in self.per_worker.items())

    def __str__(self) -> str:
        text = f"{_count(self.workers, 'worker')} with {_describe(self.per_worker)}"
        text += " each" if self.workers > 1 else ""
        return text + (f", in groups of {self.together} on one node" if self.together > 1 else "")


def nodes() -> dict[str, dict[str, float]]:
    """The resources of each living node, by its id."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def total(resource: str) -> float:
    return sum(node.get(resource, 0) for node in nodes().values())


def shortfall(request: Request, have: list[dict[str, float]] | None = None) -> str | None:
    """Why these nodes, by default the cluster's, can never hold the request; None if they can."""
    have = list(nodes().values()) if have is None else have
    rooms = [request.room(node) for node in have]
    fit = sum(room - room % request.together for room in rooms)
    if fit >= request.workers:
        return None
    fixes = []
    # A divisor of the number that was asked for also divides the batch.
    if fewer := [n for n in range(request.together, fit + 1, request.together) if request.workers % n == 0]:
        fixes.append(f"--workers {fewer[-1]}")
    elif fewer := [n for n in range(1, sum(rooms) + 1) if request.workers // request.together % n == 0]:
        fixes.append(f"--tensor-parallel 1 --workers {fewer[-1]}")
    if request.gpu and not any(node.get("GPU") for node in have):
        fixes.append("--device cpu")
    elif smaller := _fewer_cpus(request, have):
        fixes.append(f"--cpus-per-worker {smaller:g}")
    fixes.append("--wait-for-resources SECONDS if an autoscaler will add nodes")
    kinds = [_describe(node) for node in have]
    exists = " and ".join(f"{_count(kinds.count(kind), 'node')} with {kind}" for kind in sorted(set(kinds)))
    return f"Asked for {request}, but the cluster has {exists}. Use {', or '.join(fixes)}."


@contextmanager
def reserve(request: Request, wait: float) -> Iterator[PlacementGroup]:
    """Hold room for the request, a bundle for each group. `wait` is how long an autoscaler is given."""
    if not wait and (problem := shortfall(request)):
        raise UserError(problem)
    bundle = {name: amount * request.together for name, amount in request.per_worker.items()}
    group = ray.util.placement_group([bundle] * (request.workers // request.together), strategy="PACK")
    try:
        started = time.monotonic()
        limit = wait or BUSY_SECONDS
        pause = min(limit, 5)
        while not group.wait(pause):
            waited = time.monotonic() - started
            free = _describe(ray.available_resources())
            if waited >= limit:
                problem = shortfall(request) or (
                    f"Asked for {request}, but other work holds the cluster: only {free} are free. "
                    "Stop that work, or wait longer with --wait-for-resources SECONDS."
                )
                raise UserError(f"Gave up after {waited:.0f} s. {problem}")
            log.info("Waiting for %s; free: %s. Giving up in %.0f s.", request, free, limit - waited)
            pause = min(limit - waited, 30)
        yield group
    finally:
        ray.util.remove_placement_group(group)


def place(request: Request, wait: float) -> list[str]:
    """The id of a node for each worker, such that the workers of a group are neighbours on one node."""
    with reserve(request, wait) as group:
        hosts = ray.util.placement_group_table(group)["bundles_to_node_id"].values()
    return [node for node in sorted(hosts) for _ in range(request.together)]


def _fewer_cpus(request: Request, have: list[dict[str, float]]) -> float | None:
    for cpus in (16, 8, 4, 2, 1, 0.5, 0.25):
        rooms = [Request(request.workers, cpus, request.gpu).room(node) for node in have]
        if sum(room - room % request.together for room in rooms) >= request.workers:
            return cpus
    return None


def _describe(resources: dict[str, float]) -> str:
    return f"{_count(resources.get('CPU', 0), 'CPU')} and {_count(resources.get('GPU', 0), 'GPU')}"


def _count(number: float, noun: str) -> str:
    return f"no {noun}" if not number else f"{number:g} {noun}{'' if number == 1 else 's'}"
