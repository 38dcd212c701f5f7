"""When the driver restarts Ray Train's workers and when it does not, with work that needs no model."""

import re
import signal
import sys

import pytest

from support.runs import started

DRIVER = """
import functools, os, sys, time
from types import SimpleNamespace
from maskllm.config.cluster import JobOptions
from maskllm.errors import UserError
from ray_jobs.cluster import connection
from ray_jobs.cluster.resources import Request
from ray_jobs.train.supervisor import supervise

def hang_and_then_crash(relay):
    import torch, torch.distributed as dist
    first = not os.path.exists(MARK)
    dist.barrier()
    if dist.get_rank() == 0:
        open(MARK, "w").close()
        relay.send(SimpleNamespace(step=7))
    dist.barrier()
    if not first:
        raise OSError("the disk is on fire")
    if dist.get_rank() == 1:
        time.sleep(3600)
    dist.all_reduce(torch.ones(1))

def refuse(relay):
    relay.send(SimpleNamespace(step=8))
    relay.send(UserError("Refused."))
    raise UserError("Refused.")

def hang(relay):
    relay.send(SimpleNamespace(step=9))
    time.sleep(3600)

MARK, say = sys.argv[1], functools.partial(print, file=sys.stdout, flush=True)
sys.stdout = sys.stderr  # as in the command line: Ray prints a worker's death to stdout
with connection.connect(JobOptions()):
    for work, workers, minutes in ((hang_and_then_crash, 2, 0.15), (refuse, 1, 10), (hang, 1, 0)):
        options, request = JobOptions(max_restarts=1, hang_minutes=minutes), Request(workers, 0.5, gpu=False)
        try:
            supervise(work, request, options, lambda event: say(event.step))
        except UserError as error:
            say(error)
"""


@pytest.mark.slow
def test_a_hang_is_named_and_retried_a_refusal_is_not_and_a_second_ctrl_c_ends_a_hung_run(tmp_path):
    with started([sys.executable, "-c", DRIVER, tmp_path / "tried"]) as run:
        run.until(lambda: "9" in run.stdout, "the last job")
        run.process.send_signal(signal.SIGINT)
        run.until(lambda: "writing a checkpoint" in run.stderr, "the first Ctrl-C to be seen")
        run.process.send_signal(signal.SIGINT)
        run.wait(-signal.SIGINT)
        first, second, gave_up, *rest = run.stdout.splitlines()
        assert (first, second, rest) == ("7", "7", ["8", "Refused.", "9"])
        line = DRIVER.splitlines().index("        time.sleep(3600)") + 1
        assert re.search(rf"Worker 1 on .* hung .*<string>:{line}\. Restarting", run.stderr), run.stderr
        assert "no further in 1 restarts" in gave_up
        assert "OSError: the disk is on fire" in run.stderr
