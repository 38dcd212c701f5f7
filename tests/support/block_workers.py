"""Whole runs on two forked workers that are killed once: `block_workers.py CONFIG OUT [CONFIG OUT ...]`.

They are what Ray Train's workers would be, without the seconds that each start of those takes.
"""

import os
import pickle
import signal
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException, start_processes

from maskllm.config import Config
from maskllm.config.file import read_config
from maskllm.pipeline import sequence, training
from maskllm.pipeline.executor import Executor


def work(rank, inputs, folder, doomed):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store-{doomed}", rank=rank, world_size=2)

    def should_stop():
        if doomed and rank and len(list(Path(inputs.run.config.out).glob("checkpoints/*/*/rank-*"))) >= 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return False

    events = []
    outcome = training.learn(inputs, distributed=True, observe=events.append, should_stop=should_stop)
    if outcome:
        (folder / "outcome").write_bytes(pickle.dumps((outcome, events)))
    dist.barrier()
    os._exit(0)


class Forked(Executor):
    def device(self, config):
        return "cpu"

    def learn(self, inputs, observe):
        with tempfile.TemporaryDirectory() as name:
            try:
                start_processes(work, (inputs, Path(name), True), 2, start_method="fork")
            except (ProcessExitedException, ProcessRaisedException):
                print("killed")
            start_processes(work, (inputs, Path(name), False), 2, start_method="fork")
            outcome, events = pickle.loads((Path(name) / "outcome").read_bytes())
        print("learned blocks", sorted({event.block for event in events}))
        for event in events:
            observe(event)
        return outcome


if __name__ == "__main__":
    torch.set_num_threads(1)
    for config, out in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        sequence.run("run", replace(Config(**read_config(Path(config))), out=out, workers=2), Forked())
