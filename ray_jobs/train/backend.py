"""How the workers join torch.distributed.

The stock backend meets at a TCP store, which listens on every interface and asks DNS for its own name. On a
private Ray the ranks meet at a file instead. Only they import torch, which saves the controller seconds.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import ray.train
from ray.train.backend import Backend, BackendConfig

from ray_jobs.cluster import connection

_TIMEOUT = timedelta(minutes=30)  # the stock backend's


def backend_for(gpu: bool, scratch: str) -> BackendConfig:
    if connection.is_private():
        return _FileStoreConfig(gpu, f"file://{scratch}/store")
    from ray.train.torch import TorchConfig

    class _Joining(TorchConfig().backend_cls):  # type: ignore[misc]
        def on_start(self, workers: Any, config: Any) -> None:
            workers.execute(_use_rays_interface)
            super().on_start(workers, config)

    class OverTheNetwork(TorchConfig):
        backend_cls = _Joining

    return OverTheNetwork("nccl" if gpu else "gloo")


def _use_rays_interface() -> None:
    """Have gloo listen where Ray does. It would go by the host's name, which Debian maps to loopback."""
    address = ray.util.get_node_ip_address()
    for name, own in psutil.net_if_addrs().items():
        if any(each.address == address for each in own):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


@dataclass
class _FileStoreConfig(BackendConfig):
    gpu: bool
    store: str

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharingGpus

    @contextmanager
    def train_func_context(self) -> Iterator[None]:
        import torch.distributed as dist
        from ray.train.torch.config import TorchConfigContextManager

        context = ray.train.get_context()
        rank, size = context.get_world_rank(), context.get_world_size()
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(context.get_local_rank()))
        with TorchConfigContextManager():  # selects this worker's GPU
            dist.init_process_group(
                "nccl" if self.gpu else "gloo", self.store, _TIMEOUT, rank=rank, world_size=size
            )
            yield


class _SharingGpus(Backend):
    share_cuda_visible_devices = True  # NCCL must see its peers' GPUs
