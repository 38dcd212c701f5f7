"""The driver's side of training: following the workers, restarting them and stopping them.

Each attempt is a trainer of its own. Ray Train's built-in retries would keep workers pinned to a node that is
gone, wait for room without a word, repeat a refusal, and count the faults of a week as if they came in a row.
"""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
from ray._private.state import state as cluster_state
from ray.train import TrainingFailedError

from maskllm.config.cluster import JobOptions
from maskllm.errors import UserError
from ray_jobs.cluster import resources
from ray_jobs.cluster.relay import Finished, Relay
from ray_jobs.train.watchdog import Pulse, Watchdog, pulsing
from ray_jobs.train.workers import Workers

log = logging.getLogger(__name__)


@dataclass
class _Attempt:
    watchdog: Watchdog
    step: int = -1  # the last one heard of
    finished: Finished | None = None
    refusal: UserError | None = None
    failure: TrainingFailedError | None = None
    drained: bool = False
    hung: str | None = None

    def take(self, items: list[Any], observe: Callable[[Any], None]) -> None:
        for item in items:
            if isinstance(item, Finished):
                self.finished = item
            elif isinstance(item, Pulse):
                self.watchdog.hear(item)
            elif isinstance(item, UserError):
                self.refusal = self.refusal or item
            else:
                self.step = item.step
                observe(item)


def supervise(
    work: Callable[[Relay], None],
    request: resources.Request,
    options: JobOptions,
    observe: Callable[[Any], None],
    started: Workers | None = None,
) -> Any:
    """Run `work` on every rank until rank 0 sends `Finished`, and pass all that it sends before to `observe`.

    `work` resumes by itself, and returns early, with a checkpoint written, once `relay.should_stop()`.
    The first attempt uses the `started` workers, if there are any.
    """
    furthest, in_a_row = -1, 0
    while True:
        with started or Workers(request, options.wait_for_resources) as workers:
            workers.relay.order(partial(pulsing, work))
            workers.relay.order(None)
            attempt, started = _follow(workers, observe, Watchdog(options.hang_minutes)), None
        if attempt.finished:
            return attempt.finished.result
        if attempt.refusal:
            raise attempt.refusal
        in_a_row = 1 if attempt.step > furthest else in_a_row + 1
        furthest = max(furthest, attempt.step)
        if in_a_row > options.max_restarts and not attempt.drained:
            log.error("%s", attempt.hung or attempt.failure)
            raise UserError(
                f"Training failed, and got no further in {options.max_restarts} restarts (--max-restarts). "
                "Remove the cause above; the same command then goes on from the last checkpoint."
            )
        log.warning("\n%s Restarting from the last checkpoint.", _cause(attempt))


def _follow(workers: Workers, observe: Callable[[Any], None], watchdog: Watchdog) -> _Attempt:
    attempt, asked = _Attempt(watchdog), False
    relay, fitting = workers.relay, workers.fitting
    nodes = {*workers.nodes, ray.get_runtime_context().get_node_id()}  # the run ends with the driver's too
    with _catching_signals() as signals:
        try:
            while True:
                ended = bool(wait([fitting], timeout=0.1).done)
                attempt.take(relay.receive(), observe)
                if ended:
                    break
                if len(signals) > 1 or (signals and attempt.step < 0):
                    raise _leaving(signals[0])  # told twice, or with nothing to save yet
                attempt.hung = attempt.hung or watchdog.end_if_hung()
                attempt.drained |= not nodes.isdisjoint(cluster_state.get_draining_nodes())
                if not asked and (signals or attempt.drained):
                    why = "Stopping (a second signal ends it at once)" if signals else "A node is leaving"
                    log.warning("\n%s: writing a checkpoint.", why)
                    relay.ask_to_stop()
                    asked = True
            fitting.result()
        except TrainingFailedError as error:
            attempt.failure = error
        except Exception:
            if not signals:  # a signal sent to the whole process group takes Ray down too
                raise
        if signals:
            log.warning("Stopped. The same command goes on from the last checkpoint.")
            raise _leaving(signals[0])
    return attempt


@contextmanager
def _catching_signals() -> Iterator[list[int]]:
    signals: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {n: signal.signal(n, lambda number, _: signals.append(number)) for n in numbers}
    try:
        yield signals
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _leaving(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def _cause(attempt: _Attempt) -> str:
    if attempt.hung:
        return attempt.hung
    if attempt.drained:
        return "A node has left."
    failures: dict[int, Exception] = getattr(attempt.failure, "worker_failures", {})
    # When one rank dies, the others fail in their next collective. The death is the cause.
    died = [rank for rank, error in failures.items() if hasattr(error, "health_check_failure")]
    if died:
        return f"Worker {died[0]} died."
    return f"Training failed: {str(attempt.failure).strip().splitlines()[-1].rstrip('.')}."
