"""When the driver restarts Ray Train's workers and when it does not, with work that needs no model."""

import signal
import sys

from support.runs import started

DRIVER = """
import time
from types import SimpleNamespace
from maskllm.config.cluster import JobOptions
from maskllm.errors import UserError
from ray_jobs import cluster
from ray_jobs.resources import Request
from ray_jobs.train import supervise

def crash(relay):
    with relay.forwarding():
        relay.send(SimpleNamespace(step=7))
        raise OSError("the disk is on fire")

def refuse(relay):
    with relay.forwarding():
        relay.send(SimpleNamespace(step=8))
        relay.send(UserError("Refused."))
        raise UserError("Refused.")

def hang(relay):
    relay.send(SimpleNamespace(step=9))
    time.sleep(3600)

options = JobOptions(max_restarts=1)
with cluster.connect(options):
    for work in (crash, refuse, hang):
        try:
            supervise(work, Request(1, 1, gpu=False), options, lambda event: print(event.step, flush=True))
        except UserError as error:
            print(error, flush=True)
"""


def test_a_fault_is_retried_a_refusal_is_not_and_a_second_ctrl_c_ends_a_hung_run():
    with started([sys.executable, "-c", DRIVER]) as run:
        run.until(lambda: "9" in run.stdout, "the last job")
        run.process.send_signal(signal.SIGINT)
        run.until(lambda: "writing a checkpoint" in run.stderr, "the first Ctrl-C to be seen")
        run.process.send_signal(signal.SIGINT)
        run.wait(-signal.SIGINT)
        first, second, gave_up, *rest = run.stdout.splitlines()
        assert (first, second, rest) == ("7", "7", ["8", "Refused.", "9"])
        assert "no further in 1 restarts" in gave_up
        assert "Training failed: OSError: the disk is on fire" in run.stderr
