"""`maskllm run` as a process of its own, which a test can watch, signal and kill."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil

from ray_jobs.cluster import short_temporary_folder
from support.ray import ROOT, kill_tree, wait_until

STEPS = 120
# With noise and stochastic rounding, which a resumed run must draw again. Only the last mask is validated.
TINY = [
    *("--seq-len", "32", "--batch-size", "4", "--calibration-samples", "8", "--eval-windows", "8"),
    *("--recipe", "lean", "--loss", "next-token", "--steps", str(STEPS), "--validate-every", str(STEPS)),
    *("--device", "cpu"),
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
        found = []
        for process in self.descendants():
            with suppress(psutil.NoSuchProcess):
                found += [process] if "ray::RayTrainWorker" in " ".join(process.cmdline()) else []
        return found


@contextmanager
def started(command, env=None, cwd=ROOT):
    folder = short_temporary_folder()  # also for what a killed run leaves in TMPDIR
    env = {**(env or os.environ), "TMPDIR": str(folder), "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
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


def losses(metrics):
    """Each step's loss, from the bytes of metrics.jsonl, in the order of the file."""
    rows = [json.loads(line) for line in metrics.splitlines()]
    return [(row["step"], row["loss"]) for row in rows if row["step"]]
