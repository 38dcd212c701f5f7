"""`maskllm run` as a process of its own, which a test can watch, signal and kill."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from support.ray import ROOT, kill_tree, started_by, wait_until

STEPS = 120
# The default recipe and loss. Only the last mask is validated.
TINY = [
    *("--seq-len", "32", "--batch-size", "4", "--calibration-samples", "8", "--eval-windows", "16"),
    *("--steps", str(STEPS), "--validate-every", str(STEPS), "--device", "cpu"),
]


class Command:
    def __init__(self, process, folder):
        self.process, self._folder = process, folder

    @property
    def stdout(self):
        return (self._folder / "stdout").read_text()

    @property
    def stderr(self):
        return (self._folder / "stderr").read_text()

    def until(self, condition, what):
        def met():
            assert self.process.poll() is None, f"ended before {what}:\n{self.stdout}\n{self.stderr}"
            return condition()

        return wait_until(met, what, seconds=900)

    def wait(self, expected=0):
        assert self.process.wait(1200) == expected, f"{self.stdout}\n{self.stderr}"
        return self

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def workers(self):
        return started_by(self.process.pid, "ray::RayTrainWorker")


@contextmanager
def started(command, env=None, cwd=ROOT):
    folder = Path(tempfile.mkdtemp(prefix="maskllm-", dir="/tmp"))  # also for what a killed run leaves
    env = {**(env or os.environ), "TMPDIR": str(folder), "OMP_NUM_THREADS": "1"}
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]])  # conftest has added STARTUP
    with (folder / "stdout").open("w") as out, (folder / "stderr").open("w") as err:
        process = subprocess.Popen([str(word) for word in command], env=env, cwd=cwd, stdout=out, stderr=err)
    try:
        yield Command(process, folder)
    finally:
        if process.poll() is None:
            kill_tree(process.pid)
        process.wait()
        shutil.rmtree(folder, ignore_errors=True)


def maskllm(*arguments, **settings):
    return started([sys.executable, "-m", "ray_jobs", *arguments], **settings)


@contextmanager
def one_thread():
    """As the commands that `started` runs. The number of threads decides the order of a sum."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def losses(metrics):
    """Each step's loss, from the bytes of metrics.jsonl, in the order of the file."""
    rows = [json.loads(line) for line in metrics.splitlines()]
    return [(row["step"], row["loss"]) for row in rows if row["step"]]
