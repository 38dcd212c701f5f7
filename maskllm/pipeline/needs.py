"""What a run needs of each machine: the run's folder, its inputs, and room on the disk."""

import os
import shutil
import socket
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass

from maskllm import data, learning
from maskllm.errors import UserError
from maskllm.io import lease
from maskllm.io.shared import require_shared
from maskllm.io.storage import Location
from maskllm.model import loading
from maskllm.pipeline.inputs import Run
from maskllm.pipeline.payback import disk_bytes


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


def needs_of(run: Run, writer: str, learned: bool) -> Needs:
    config, folder = run.config, run.folder
    shapes = loading.empty_model(loading.load_config(config), config.trust_remote_code)
    model = sum(weight.nbytes for weight in shapes.parameters())
    checkpoint = learning.checkpoint_bytes(shapes, config)
    stores = [os.path.abspath(word) for word in config.data if os.path.exists(word) and data.is_store(word)]
    results = disk_bytes(model, 0, config)
    in_all = disk_bytes(model, checkpoint, config) - folder.checkpoints.size()
    return Needs(
        out=folder.root,
        writer=writer,
        inputs=[path for path in (config.model, config.prior, *stores) if os.path.isabs(path)],
        out_bytes=results if learned else max(results, in_all),
        staging_bytes=max(model, checkpoint),
    )
