"""What `maskllm doctor --address` adds: every node's software, the shared storage, and the network."""

import logging
import secrets
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from maskllm.errors import UserError
from maskllm.io.shared import require_shared
from maskllm.io.storage import Location
from maskllm.io.tables import table
from ray_jobs.cluster import nodes, tasks
from ray_jobs.train.all_reduce import bandwidths

log = logging.getLogger(__name__)


class ClusterFindings(NamedTuple):
    data: dict[str, Any]
    lines: list[str]
    problems: list[str]


def check_cluster(out: str) -> ClusterFindings:
    found = nodes.survey()
    if not found:
        return ClusterFindings({"nodes": []}, [], ["the cluster has no node with a CPU. Add a worker node."])
    problems = [problem for node in found.values() for problem in node.missing()]
    gpu_faults = [fault for node in found.values() if (fault := node.gpu_fault())]
    # A worker for each GPU, as in training. Without GPUs that work, one for each node.
    on_gpus = [id for id, node in found.items() for _ in range(node.gpus)] if not gpu_faults else []
    speeds: dict[str, float] = {}
    if len(places := on_gpus or list(found)) > 1 and not problems:
        log.info("Starting %d workers for an all-reduce.", len(places))
        try:
            speeds = bandwidths(places, gpu=bool(on_gpus))
        except UserError as error:
            problems.append(str(error))
    problems += gpu_faults + nodes.differences(found.values()) + (_unshared(Location(out)) if out else [])

    rows = [
        [str(node), node.gpus, node.driver_cuda or "none", *(x or "none" for x in node.versions.values())]
        for node in found.values()
    ]
    lines = [table(["Node", "GPUs", "Driver's CUDA", *nodes.PACKAGES], rows), ""]
    lines += [f"All-reduce of {len(places)} workers over {x}: {speeds[x] / 1e9:.2f} GB/s." for x in speeds]
    lines += ["Shared storage was not tried: give a run's folder as --out."] * (not out)
    data = {"nodes": [node._asdict() for node in found.values()], "all_reduce_bytes_per_second": speeds}
    return ClusterFindings(data, lines, problems)


def _unshared(out: Location) -> list[str]:
    existed, mark = out.exists(), out / f".doctor-{secrets.token_hex(4)}.partial"
    mark.write_bytes(b"")
    try:
        return list(filter(None, tasks.on_each_node(partial(_try_folder, out, mark.name)).values()))
    finally:
        mark.delete()
        with suppress(OSError):
            if not existed and not out.children():
                out.delete()


def _try_folder(out: Location, mark: str) -> str | None:
    try:
        require_shared(out, (out / mark).exists)
    except UserError as error:
        return str(error)
    return None
