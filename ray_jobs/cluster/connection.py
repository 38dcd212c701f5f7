"""Joining a Ray cluster or starting a private one.

Ray is imported on use: it reads its settings from the environment when it is first imported.
"""

import logging
import os
import secrets
import signal
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from maskllm.config.cluster import ClusterOptions
from maskllm.errors import UserError
from maskllm.io.environment import environment
from maskllm.io.scratch import Scratch
from ray_jobs.shadows import in_own_folder

log = logging.getLogger(__name__)

_MULTI_NODE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # despite its name, it works on Linux too
_STARTED_BY = "MASKLLM_RAY_STARTED_BY"

# With these and `private_home`, Ray listens on loopback only and contacts nothing outside the machine.
LOOPBACK_ENVIRONMENT = {
    _MULTI_NODE: "0",  # else Ray binds all interfaces, and aims a socket at a public DNS server
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",  # `ray start` posts one report even with the statistics off
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",  # at Ray's 15, any other busy program on the machine starves the workers
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


def is_private() -> bool:
    """Whether this process belongs to a Ray that is confined to this machine's loopback interface."""
    return os.environ.get(_MULTI_NODE) == "0"


def is_given(options: ClusterOptions) -> bool:
    """Whether there is a cluster to join: by --address, or by RAY_ADDRESS, which `ray job submit` sets."""
    return bool(options.address or os.environ.get("RAY_ADDRESS"))


def is_embedded() -> bool:
    """Whether this very process started the Ray that it is connected to."""
    return os.environ.get(_STARTED_BY) == str(os.getpid())


def private_home(folder: Path) -> dict[str, str]:
    """Variables for Ray's own processes. Without this file in HOME, the head queries clouds' metadata."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase()}


def short_scratch() -> Scratch:
    """Ray keeps Unix sockets in its folder, and their paths may have 107 bytes at most."""
    return Scratch(None if len(tempfile.gettempdir()) < 25 else "/tmp")


@contextmanager
def connect(options: ClusterOptions) -> Iterator[None]:
    """Join the given or surrounding cluster, or else start a private Ray that ends with the block."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            # ray.init puts in a handler of its own, and never takes it out.
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        if is_given(options):
            _join(options.address or os.environ["RAY_ADDRESS"], stack)
        else:
            _start(stack)
        yield


def _job_config() -> Any:
    """Ray puts the working folder first on its workers' path, except for a client's job."""
    from ray.job_config import JobConfig

    return JobConfig(_client_job=not in_own_folder())


def _join(address: str, stack: ExitStack) -> None:
    if "://" in address:
        raise UserError(
            f"{address} is not the HOST:PORT of a cluster's head. From outside the cluster, run this command "
            "through `ray job submit --address URL -- python -m ray_jobs ...`."
        )
    import ray

    stack.callback(ray.shutdown)
    try:
        host, _, port = address.rpartition(":")
        if host:  # Ray itself would try for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=20).close()
        ray.init(address=address, job_config=_job_config(), logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, OverflowError, ValueError, ray.exceptions.AuthenticationError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"Cannot join the Ray cluster at {address} ({cause}). Check the address and "
            "RAY_AUTH_TOKEN, or leave out --address and RAY_ADDRESS to run on this machine alone."
        ) from error


def _start(stack: ExitStack) -> None:
    # Ray reads the token once in a process, so it stays set for any later start.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    # Left on, a thread that outlived the shutdown could start a new Ray, with none of our settings.
    ours = {_STARTED_BY: str(os.getpid()), "RAY_ENABLE_AUTO_CONNECT": "0"}
    stack.enter_context(environment(LOOPBACK_ENVIRONMENT | ours))
    import ray
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False  # for a program that had imported Ray before this point
    folder = stack.enter_context(_session_folder())
    stack.callback(ray.shutdown)
    home = str(Path.home())  # tasks need the user's model cache, hub token and credentials
    with environment(private_home(folder)):
        ray.init(
            address="local",
            job_config=_job_config(),
            include_dashboard=False,
            object_store_memory=512 << 20,  # models and checkpoints never pass through it
            runtime_env={"env_vars": {"HOME": home}},
            logging_level=logging.ERROR,
            log_to_driver=False,
            _temp_dir=str(folder),
        )


@contextmanager
def _session_folder() -> Iterator[Path]:
    """A folder for Ray's sockets and logs, kept only after a failure that the logs may explain."""
    with (scratch := short_scratch()) as folder:
        try:
            yield folder
        except Exception as error:
            if not isinstance(error, UserError):
                scratch.keep()
                log.error("Ray's logs are in %s", folder / "session_latest" / "logs")
            raise
