"""Whether this machine shares a folder with the driver."""

import os
import socket
import time
from collections.abc import Callable

from maskllm.errors import UserError
from maskllm.io.storage import Location

_LAG_SECONDS = 5  # what a network file system may need to show a new file


def require_shared(folder: Location, sees_drivers_file: Callable[[], bool]) -> None:
    """Find a file that the driver wrote, and write one beside it."""
    node, deadline = socket.gethostname(), time.monotonic() + _LAG_SECONDS
    while not sees_drivers_file():
        if time.monotonic() > deadline:
            raise UserError(
                f"On the node {node}, {folder} is not the folder that the driver writes. A cluster needs "
                "shared storage: give --out a volume that all nodes mount at one path, or an s3:// URL."
            )
        time.sleep(0.5)
    probe = folder / f".probe-{node}-{os.getpid()}.partial"
    try:
        probe.write_bytes(b"")
        probe.delete()
    except OSError as error:
        raise UserError(f"The node {node} cannot write {folder} ({error}). Give it access.") from error
