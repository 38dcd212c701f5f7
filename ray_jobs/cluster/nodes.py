"""What each node has installed. Asking imports no torch and reserves nothing, so it takes a second."""

import ctypes
import logging
import runpy
import socket
from collections.abc import Collection
from contextlib import suppress
from importlib import metadata, util
from pathlib import Path
from typing import NamedTuple

import ray

from maskllm.errors import UserError
from ray_jobs.cluster import resources, tasks

log = logging.getLogger(__name__)

PACKAGES = ("torch", "transformers", "deepspeed")  # Ray itself refuses another Python or Ray


class Node(NamedTuple):
    host: str
    address: str
    gpus: int  # as Ray counts them
    versions: dict[str, str | None]
    torch_cuda: str | None  # the version of CUDA that torch was built for
    driver_cuda: str | None  # the newest that the driver runs

    def __str__(self) -> str:
        return f"{self.host} ({self.address})"

    def missing(self) -> list[str]:
        absent = [name for name, version in self.versions.items() if not version]
        return [f"{self} has no {name}. Install maskllm on every node." for name in absent]

    def gpu_fault(self) -> str | None:
        if not self.gpus:
            return None
        if not self.driver_cuda:
            return f"{self} offers Ray a GPU, and has no NVIDIA driver. Install one, or give it --num-gpus=0."
        if not self.torch_cuda:
            return f"{self} has a GPU, and a build of torch for CPUs. Install a CUDA build."
        if int(self.driver_cuda.partition(".")[0]) < int(self.torch_cuda.partition(".")[0]):
            return (
                f"The driver of {self} runs CUDA {self.driver_cuda}, and its torch needs {self.torch_cuda}. "
                "Upgrade the driver (CUDA 13 needs 580 or later)."
            )
        return None


def survey() -> dict[str, Node]:
    """The nodes that can take work, by their ids."""
    have = resources.nodes()
    found = tasks.on_each_node(_this_node)
    return {id: node._replace(gpus=int(have.get(id, {}).get("GPU", 0))) for id, node in found.items()}


def differences(nodes: Collection[Node]) -> list[str]:
    found = []
    for name in PACKAGES:
        # Without its build, such as +cpu, which rightly differs.
        holders = {version.partition("+")[0]: node for node in nodes if (version := node.versions[name])}
        if len(holders) > 1:
            where = ", ".join(f"{version} on {node}" for version, node in holders.items())
            found.append(f"The nodes differ in {name}: {where}. Install one version on all.")
    return found


def require_ready(gpu: bool) -> None:
    """The quick part of `maskllm doctor --address`."""
    nodes = [node for node in survey().values() if node.gpus or not gpu]
    for node in nodes:
        for fault in filter(None, [*node.missing(), gpu and node.gpu_fault()]):
            raise UserError(str(fault))
    for difference in differences(nodes):
        log.warning(difference)


def _this_node() -> Node:
    torch = util.find_spec("torch")
    built = runpy.run_path(str(Path(torch.origin).with_name("version.py"))) if torch and torch.origin else {}
    driver = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
    return Node(
        socket.gethostname(),
        ray.util.get_node_ip_address(),
        0,
        {
            name: next((found.version for found in metadata.distributions(name=name)), None)
            for name in PACKAGES
        },
        built.get("cuda"),
        f"{driver.value // 1000}.{driver.value % 1000 // 10}" if driver.value else None,
    )
