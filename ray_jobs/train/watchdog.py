"""Finding a rank that hangs. Each rank says whether it has moved, and the driver acts when none has."""

import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psutil
import ray
import ray.train

from ray_jobs.cluster.relay import Relay

PULSE_SECONDS = 2
_SILENT = 0.5  # of the time limit: a rank that has sent nothing for so long is frozen
_TRANSFER_BYTES = 1 << 20  # between two pulses: a download or an upload is no hang


class Pulse(NamedTuple):
    rank: int
    host: str
    node: str
    pid: int
    moved: bool
    place: str  # the line that it is in
    collectives: int  # that it has joined


def pulsing(work: Callable[[Relay], None], relay: Relay) -> None:
    """In a worker: do the work, while a thread reports on it."""
    done, rank = threading.Event(), ray.train.get_context().get_world_rank()
    who = rank, socket.gethostname(), ray.get_runtime_context().get_node_id(), os.getpid()
    watched = threading.get_ident()

    def report() -> None:
        last_stack, last_bytes = None, 0
        while not done.is_set():
            frames = traceback.walk_stack(sys._current_frames()[watched])
            stack, transferred = [f"{f.f_code.co_filename}:{line}" for f, line in frames], _transferred()
            moved = stack != last_stack or transferred - last_bytes > _TRANSFER_BYTES
            relay.send(Pulse(*who, moved, stack[0], _collectives()))
            last_stack, last_bytes = stack, transferred
            done.wait(PULSE_SECONDS)

    threading.Thread(target=report, daemon=True).start()
    try:
        work(relay)
    finally:
        done.set()


class Watchdog:
    """On the driver, for one attempt. A limit of 0 never ends a rank."""

    def __init__(self, minutes: float) -> None:
        self._minutes, self._moved = minutes, time.monotonic()
        self._ranks: dict[int, tuple[Pulse, float]] = {}

    def hear(self, pulse: Pulse) -> None:
        self._ranks[pulse.rank] = pulse, time.monotonic()
        if pulse.moved:
            self._moved = time.monotonic()

    def end_if_hung(self) -> str | None:
        """End all ranks if none has moved within the limit, and say which one held up the others."""
        now, limit = time.monotonic(), 60 * self._minutes
        if not (self._ranks and limit and now - self._moved > limit):
            return None
        ranks, self._ranks, self._minutes = self._ranks.values(), {}, 0
        # The others wait for it in a collective that it has not joined.
        culprit, _ = min(ranks, key=lambda seen: (now - seen[1] < _SILENT * limit, seen[0].collectives))
        for pulse, _ in ranks:
            _kill.options(label_selector={"ray.io/node-id": pulse.node}).remote(pulse.pid)
        return (
            f"Worker {culprit.rank} on {culprit.host} hung for {limit / 60:g} minutes (--hang-minutes), "
            f"in {culprit.place}."
        )


@ray.remote(num_cpus=0)
def _kill(pid: int) -> None:
    with suppress(ProcessLookupError):  # a frozen process would never read a request to stop
        os.kill(pid, signal.SIGKILL)


def _transferred() -> int:
    with suppress(AttributeError, psutil.Error):  # only Linux counts these
        counters = psutil.Process().io_counters()
        return int(counters.read_chars + counters.write_chars)
    return 0


def _collectives() -> int:
    groups = list(sys.modules["torch.distributed"].distributed_c10d._world.pg_map)
    return sum(group._get_sequence_number_for_group() for group in groups)
