"""Proof, before the first step, that each node shares the run's folder, sees its inputs and has room."""

import os
import shutil
import socket
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass

import ray

from maskllm.errors import UserError
from maskllm.storage import Location
from ray_jobs import lease, resources

_LAG_SECONDS = 5  # what a network file system may need to show a new file


@dataclass(frozen=True)
class Needs:
    out: Location
    writer: str  # the id in the folder's lease, which only a node that shares the folder can read
    inputs: Sequence[str]  # local paths
    out_bytes: int  # that the run will add to its folder
    staging_bytes: int  # the most that a node holds on its own disk for an upload


def check_all(needs: Needs) -> None:
    """Check each node that can take work. One that joins later is checked by its workers."""
    probe = ray.remote(num_cpus=0)(_problem)
    ids = [node for node, has in resources.nodes().items() if has.get("CPU")]
    pending = [probe.options(label_selector={"ray.io/node-id": node}).remote(needs) for node in ids]
    answered, _ = ray.wait(pending, num_returns=len(pending), timeout=120) if pending else ([], [])
    for answer in answered:
        try:
            problem = ray.get(answer)
        except ray.exceptions.NodeDiedError:
            continue
        if problem:
            raise problem


def check_here(needs: Needs) -> None:
    """Read the driver's lease, and write a file beside it."""
    node = socket.gethostname()
    deadline = time.monotonic() + _LAG_SECONDS
    while (lease.holder(needs.out) or {}).get("id") != needs.writer:
        if time.monotonic() > deadline:
            raise UserError(
                f"On the node {node}, {needs.out} is not the folder that the driver writes. A cluster needs "
                "shared storage: give --out a volume that all nodes mount at one path, or an s3:// URL."
            )
        time.sleep(0.5)
    probe = needs.out / f".probe-{node}-{os.getpid()}.partial"
    try:
        probe.write_bytes(b"")
        probe.delete()
    except OSError as error:
        raise UserError(f"The node {node} cannot write {needs.out} ({error}). Give it access.") from error
    for path in needs.inputs:
        if not os.path.exists(path):
            raise UserError(
                f"The node {node} has no {path}. Put it on shared storage, in an object store, or in the "
                "--working-dir of `ray job submit`."
            )


def _check_disk(needs: Needs) -> None:
    if needs.out.is_local:
        folder, needed = str(needs.out), needs.out_bytes
        fix = "Free some, choose another --out, or lower --keep-checkpoints"
    else:
        folder, needed = tempfile.gettempdir(), needs.staging_bytes
        fix = "Files wait there for their upload: free some, or point TMPDIR to a larger disk"
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise UserError(
            f"The run needs {needed / 1e9:,.2f} GB in {folder} on {socket.gethostname()}, and "
            f"{free / 1e9:,.2f} GB are free. {fix}."
        )


def _problem(needs: Needs) -> UserError | None:
    try:
        check_here(needs)
        _check_disk(needs)
    except UserError as error:
        return error
    return None
