"""The driver's side of a Ray Train job: placing the workers, following them, restarting and stopping them.

Each attempt is a trainer of its own. Ray Train's built-in retries would keep workers pinned to a node that is
gone, wait for room without a word, repeat a refusal, and count the faults of a week as if they came in a row.
"""

import logging
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ray._private.state import state as cluster_state
from ray.train import TrainingFailedError
from ray.train.torch import TorchConfig
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.torch.torch_trainer import TorchTrainer

from maskllm.config.cluster import JobOptions
from maskllm.errors import UserError
from ray_jobs import cluster, resources
from ray_jobs.backend import FileStoreConfig
from ray_jobs.relay import Finished, Relay

log = logging.getLogger(__name__)

_TRAIN_SETTINGS = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # that folder is on the driver's node only
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # the driver watches, with no barrier in each step
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
}


@dataclass
class _Attempt:
    step: int = -1  # the last one heard of
    finished: Finished | None = None
    refusal: UserError | None = None
    failure: TrainingFailedError | None = None
    drained: bool = False


@dataclass
class _Signals:
    received: list[int] = field(default_factory=list)

    def leave(self) -> BaseException:
        return (
            KeyboardInterrupt() if self.received[0] == signal.SIGINT else SystemExit(128 + self.received[0])
        )


def supervise(
    work: Callable[[Relay], None],
    request: resources.Request,
    options: JobOptions,
    observe: Callable[[Any], None],
) -> Any:
    """Run `work` on every rank until rank 0 sends `Finished`, and pass all that it sends before to `observe`.

    `work` resumes by itself, and returns early, with a checkpoint written, once `relay.should_stop()`.
    """
    relay, furthest, in_a_row = Relay(), -1, 0
    while True:
        nodes = resources.place(request, options.wait_for_resources)
        attempt = _run_attempt(work, relay, request, nodes, observe)
        if attempt.finished:
            return attempt.finished.result
        if attempt.refusal:
            raise attempt.refusal
        in_a_row = 1 if attempt.step > furthest else in_a_row + 1
        furthest = max(furthest, attempt.step)
        if in_a_row > options.max_restarts and not attempt.drained:
            log.error("%s", attempt.failure)
            raise UserError(
                f"Training failed, and got no further in {options.max_restarts} restarts (--max-restarts). "
                "Remove the cause above; the same command then goes on from the last checkpoint."
            )
        log.warning("\n%s Restarting from the last checkpoint.", _cause(attempt))


def _run_attempt(
    work: Callable[[Relay], None],
    relay: Relay,
    request: resources.Request,
    nodes: list[str],
    observe: Callable[[Any], None],
) -> _Attempt:
    attempt, asked = _Attempt(), False
    relay.set_stop(False)
    with tempfile.TemporaryDirectory(prefix="maskllm-") as scratch, _catching_signals() as signals:
        fitting = _in_background(_trainer(work, relay, request, nodes, scratch).fit)
        try:
            while True:
                ended = bool(wait([fitting], timeout=0.2).done)
                _receive(relay, attempt, observe)
                if ended:
                    break
                if len(signals.received) > 1 or (signals.received and attempt.step < 0):
                    raise signals.leave()  # told twice, or with nothing to save yet
                attempt.drained |= not set(nodes).isdisjoint(cluster_state.get_draining_nodes())
                if not asked and (signals.received or attempt.drained):
                    why = (
                        "Stopping (a second signal ends it at once)"
                        if signals.received
                        else "A node is leaving"
                    )
                    log.warning("\n%s: writing a checkpoint.", why)
                    relay.set_stop(True)
                    asked = True
            fitting.result()
        except TrainingFailedError as error:
            attempt.failure = error
        except Exception:
            if not signals.received:  # a signal sent to the whole process group takes Ray down too
                raise
        if signals.received:
            log.warning("Stopped. The same command goes on from the last checkpoint.")
            raise signals.leave()
    return attempt


def _receive(relay: Relay, attempt: _Attempt, observe: Callable[[Any], None]) -> None:
    for item in relay.receive():
        if isinstance(item, Finished):
            attempt.finished = item
        elif isinstance(item, UserError):
            attempt.refusal = attempt.refusal or item
        else:
            attempt.step = item.step
            observe(item)


def _trainer(
    work: Callable[[Relay], None], relay: Relay, request: resources.Request, nodes: list[str], scratch: str
) -> TorchTrainer:
    for name, value in _TRAIN_SETTINGS.items():
        os.environ.setdefault(name, value)
    logging.getLogger("ray.train").setLevel(logging.ERROR)
    backend = "nccl" if request.gpu else "gloo"
    return TorchTrainer(
        lambda: work(relay),
        torch_config=FileStoreConfig(backend, folder=scratch)
        if cluster.is_private()
        else TorchConfig(backend),
        scaling_config=ScalingConfig(
            num_workers=request.workers,
            use_gpu=request.gpu,
            resources_per_worker=request.per_worker,
            label_selector=[{"ray.io/node-id": node} for node in nodes],
        ),
        # Ray Train stores nothing that we need: our checkpoints outlive a change of layout, and are checked.
        run_config=RunConfig(
            storage_path=scratch,
            failure_config=FailureConfig(
                max_failures=0, controller_failure_limit=0, max_preemption_failures=0
            ),
        ),
    )


def _in_background(function: Callable[[], object]) -> "Future[object]":
    """Off the main thread Ray Train leaves the signals to us. A daemon, so that exit need not wait for it."""
    future: Future[object] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


@contextmanager
def _catching_signals() -> Iterator[_Signals]:
    signals = _Signals()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {n: signal.signal(n, lambda number, _: signals.received.append(number)) for n in numbers}
    try:
        yield signals
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _cause(attempt: _Attempt) -> str:
    if attempt.drained:
        return "A node has left."
    failures: dict[int, Exception] = getattr(attempt.failure, "worker_failures", {})
    # When one rank dies, the others fail in their next collective. The death is the cause.
    died = [rank for rank, error in failures.items() if hasattr(error, "health_check_failure")]
    if died:
        return f"Worker {died[0]} died."
    return f"Training failed: {str(attempt.failure).strip().splitlines()[-1].rstrip('.')}."
