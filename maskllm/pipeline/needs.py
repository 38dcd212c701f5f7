"""What a run needs of each machine: the run's folder, its inputs, and room on the disk.

Every node imports this to check itself, so it must not import torch.
"""

import os
import shutil
import socket
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass

from maskllm.errors import UserError
from maskllm.io import lease
from maskllm.io.shared import require_shared
from maskllm.io.storage import Location


@dataclass(frozen=True)
class Needs:
    out: Location
    writer: str  # the id in the folder's lease, which only a node that shares the folder can read
    inputs: Sequence[str]  # local paths
    out_bytes: int  # that the run will add to its folder
    staging_bytes: int  # the most that a node holds on its own disk for an upload

    def check_access(self) -> None:
        require_shared(self.out, lambda: (lease.holder(self.out) or {}).get("id") == self.writer)
        for path in self.inputs:
            if not os.path.exists(path):
                raise UserError(
                    f"The node {socket.gethostname()} has no {path}. Put it on shared storage, in an object "
                    "store, or in the --working-dir of `ray job submit`."
                )

    def check_disk(self) -> None:
        if self.out.is_local:
            folder, needed = str(self.out), self.out_bytes
            fix = "Free some, choose another --out, or lower --keep-checkpoints"
        else:
            folder, needed = tempfile.gettempdir(), self.staging_bytes
            fix = "Files wait there for their upload: free some, or point TMPDIR to a larger disk"
        free = shutil.disk_usage(folder).free
        if free < needed:
            raise UserError(
                f"The run needs {needed / 1e9:,.2f} GB in {folder} on {socket.gethostname()}, and "
                f"{free / 1e9:,.2f} GB are free. {fix}."
            )
