"""A real Ray cluster of several nodes for tests: on loopback and free ports, contacting nothing outside."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ray_jobs.cluster.connection import LOOPBACK_ENVIRONMENT, private_home

ROOT = Path(__file__).parents[2]
STARTUP = ROOT / "tests/support/startup"
RAY = [sys.executable, "-m", "ray.scripts.scripts"]
# `ray start --address` is for nodes that others can reach. This is how Ray's cluster_utils adds a local one.
# As under `ray start --block`, SIGTERM drains the node. Each node unpacks a job's files into a folder of its
# own: in a shared one, it would first delete the copy that the job is running from.
_WORKER_NODE = """
import os, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
address, cpus, gpus = sys.argv[1:]
settings = RayParams(
    gcs_address=address, node_ip_address="127.0.0.1", num_cpus=int(cpus), num_gpus=int(gpus),
    object_store_memory=200_000_000, min_worker_port=0, max_worker_port=0, node_manager_port=0,
    dashboard_agent_listen_port=0, include_log_monitor=False, runtime_env_dir_name=f"resources-{os.getpid()}",
)
node = Node(settings, head=False, shutdown_at_exit=True, spawn_reaper=True)
print("Ray runtime started.")
signal.pause()
"""
# Above Ray's worker ports, and below those that Linux hands out: any process can get one of those while our
# server is still starting. The order is unseeded, so that test runs side by side differ.
_PORTS = iter(secrets.SystemRandom().sample(range(20_000, 32_000), 12_000))


def free_port():
    for port in _PORTS:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is free")


def wait_until(condition, what, seconds=300):
    """Return the first true value of `condition()`."""
    deadline, spent = time.monotonic() + seconds, time.thread_time()
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        # A costly condition must not take the cores from what it waits for.
        time.sleep(min(max(0.05, 30 * (time.thread_time() - spent)), 0.5))
        spent = time.thread_time()
    return value


def kill_tree(pid):
    """End a process that the test started, and all of its descendants, with no warning."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def started_by(pid, title):
    """The descendants of a process that have `title` in their command line."""
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [process] * (title in " ".join(process.cmdline()))
    return found


class Cluster:
    """`env` is the environment for a subprocess that should join: RAY_ADDRESS, the token and the jobs URL."""

    def __init__(self, folder, env):
        self.folder = folder
        self.nodes = []
        self.address = f"127.0.0.1:{free_port()}"
        self.jobs_url = f"http://127.0.0.1:{free_port()}"
        self.env = {
            **os.environ,
            **LOOPBACK_ENVIRONMENT,
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ADDRESS": self.address,
            "RAY_API_SERVER_ADDRESS": self.jobs_url,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",  # a job's `python`
            "OMP_NUM_THREADS": "1",
            # On busy cores the dashboard starts slowly, and if it gives up, the whole head ends.
            "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "240",
            "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "240",
            "AWS_EC2_METADATA_DISABLED": "true",
            **env,
        }

    def start_head(self, cpus, jobs):
        dashboard = ["--dashboard-host=127.0.0.1", f"--dashboard-port={self.jobs_url.rpartition(':')[2]}"]
        self._start(
            *(*RAY, "start", "--head", "--block", "--node-ip-address=127.0.0.1", "--disable-usage-stats"),
            *(f"--num-cpus={cpus}", "--num-gpus=0", "--object-store-memory=200000000"),
            *("--min-worker-port=0", "--max-worker-port=0"),  # another Ray may be using the default range
            f"--port={self.address.rpartition(':')[2]}",
            f"--dashboard-agent-listen-port={free_port()}",
            f"--ray-client-server-port={free_port()}",
            f"--temp-dir={self.folder}",
            f"--include-dashboard={jobs}",
            *(dashboard if jobs else []),
        )

    def add_node(self, cpus, gpus=0):
        """Start a worker node, and return its process. Its GPUs are only a count that Ray schedules by."""
        return self._start(sys.executable, "-c", _WORKER_NODE, self.address, str(cpus), str(gpus))

    def ray(self, *args, cwd=ROOT):
        """Run Ray's own command line, `job submit` for one, against this cluster."""
        return subprocess.run(
            [*RAY, *args], env=self.env, cwd=cwd, capture_output=True, text=True, timeout=1500
        )

    def wait_for_jobs_api(self):
        def answers():
            headers = {"Authorization": f"Bearer {self.env['RAY_AUTH_TOKEN']}"}
            with suppress(OSError):
                request = urllib.request.Request(f"{self.jobs_url}/api/version", headers=headers)
                with urllib.request.urlopen(request, timeout=10) as response:
                    return json.load(response)

        wait_until(answers, "the jobs API")

    def _logs(self):
        return "\n".join(f"{log.name}: {log.read_text()[:3000]}" for log in self.folder.glob("node-*.log"))

    def _start(self, *command):
        log = self.folder / f"node-{len(self.nodes)}.log"
        # The nodes' HOME is private, so they are told where the user's downloaded models are.
        hub = os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
        env = {**self.env, **private_home(self.folder), "HF_HOME": hub, "PYTHONUNBUFFERED": "1"}
        del env["RAY_ADDRESS"], env["RAY_API_SERVER_ADDRESS"]
        with log.open("w") as output:
            node = subprocess.Popen(command, env=env, cwd=self.folder, stdout=output, stderr=output)
        self.nodes.append(node)
        with suppress(AssertionError):  # the log says more
            wait_until(lambda: node.poll() is not None or "runtime started" in log.read_text(), "a Ray node")
        assert node.poll() is None and "runtime started" in log.read_text(), self._logs()
        return node


@contextmanager
def loopback_cluster(head_cpus=0, worker_cpus=(2,), jobs=True, env=None):
    """A head, with the jobs API unless `jobs` is false, and a worker node for each entry of `worker_cpus`."""
    cluster = Cluster(Path(tempfile.mkdtemp(prefix="maskllm-", dir="/tmp")), env or {})
    try:
        cluster.start_head(head_cpus, jobs)
        for cpus in worker_cpus:
            cluster.add_node(cpus)
        if jobs:
            cluster.wait_for_jobs_api()
        yield cluster
    finally:
        for node in reversed(cluster.nodes):
            if node.poll() is None:
                kill_tree(node.pid)
            node.wait()
        shutil.rmtree(cluster.folder, ignore_errors=True)
