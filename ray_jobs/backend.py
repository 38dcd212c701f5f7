"""torch.distributed for a Ray that is confined to loopback.

The stock backend meets at a TCP store, which listens on every interface and asks DNS for its own name. On one
machine the ranks can meet at a file.
"""

import os
import secrets
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray.train
import torch.distributed
from ray.train.backend import Backend
from ray.train.torch import TorchConfig


@dataclass
class FileStoreConfig(TorchConfig):
    folder: str = ""

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileStoreBackend


class _FileStoreBackend(Backend):
    share_cuda_visible_devices = True  # NCCL must see its peers' GPUs

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        store = f"file://{backend_config.folder}/{secrets.token_hex(8)}"
        worker_group.execute(_join, store, backend_config.backend, backend_config.timeout_s)


def _join(store: str, backend: str, seconds: int) -> None:
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(context.get_local_rank()))
    torch.distributed.init_process_group(
        backend, init_method=store, rank=rank, world_size=size, timeout=timedelta(seconds=seconds)
    )
