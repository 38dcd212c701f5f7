"""The line between the driver and its remote work: text and events come up, orders go down."""

import io
import itertools
import logging
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from logging.handlers import QueueHandler
from types import SimpleNamespace
from typing import Any

import ray
import ray.cloudpickle

_OUR_LOGGERS = ("maskllm", "ray_jobs")


@dataclass(frozen=True)
class Finished:
    """What rank 0 sends last."""

    result: Any


class _Mailbox:
    """Items stay pickled: opening one would import torch here, and hold up the line for many seconds."""

    def __init__(self) -> None:
        self.items: list[bytes] = []
        self.posted: dict[str | int, Any] = {}  # "stop", and each order by its number

    def put(self, item: bytes) -> None:
        self.items.append(item)

    def take(self) -> list[bytes]:
        items, self.items = self.items, []
        return items

    def post(self, key: str | int, value: Any) -> None:
        self.posted[key] = value

    def read(self, key: str | int) -> Any:
        return self.posted.get(key)


class Relay:
    """Made on the driver, and passed to tasks and workers as an argument."""

    def __init__(self) -> None:
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}  # it outlives any worker's node
        self._mailbox: Any = ray.remote(num_cpus=0, label_selector=here)(_Mailbox).remote()
        self._terminal = sys.stderr.isatty()
        self._level = logging.getLogger(_OUR_LOGGERS[0]).getEffectiveLevel()
        self._asking: Any = None
        self._stop, self._orders = False, 0

    def receive(self) -> list[Any]:
        """On the driver: show the text and log records that have come, and return all else."""
        others = []
        for item in map(pickle.loads, ray.get(self._mailbox.take.remote())):
            if isinstance(item, str):
                print(item, end="", file=sys.stderr, flush=True)
            elif isinstance(item, logging.LogRecord):
                logging.getLogger(item.name).handle(item)
            else:
                others.append(item)
        return others

    def ask_to_stop(self) -> None:
        ray.get(self._mailbox.post.remote("stop", True))

    def close(self) -> None:
        ray.kill(self._mailbox)

    def order(self, work: Callable[["Relay"], object] | None) -> None:
        self._mailbox.post.remote(self._orders, ray.cloudpickle.dumps(work))
        self._orders += 1

    def obey(self) -> None:
        """In a worker: run the driver's orders as they come, until one is None."""
        with self.forwarding():
            for index in itertools.count():
                while not (order := ray.get(self._mailbox.read.remote(index))):
                    time.sleep(0.05)
                if not (work := pickle.loads(order)):
                    return
                work(self)

    def send(self, item: Any) -> None:
        self._mailbox.put.remote(pickle.dumps(item))

    def should_stop(self) -> bool:
        """Cheap enough for every step: it never waits, and answers with what an earlier call has brought."""
        if self._asking is not None and ray.wait([self._asking], timeout=0)[0]:
            self._stop, self._asking = bool(ray.get(self._asking)), None
        if self._asking is None:
            self._asking = self._mailbox.read.remote("stop")
        return self._stop

    def stderr(self) -> Any:
        """A stream that ends in the driver's stderr, for progress bars."""
        stream: Any = io.StringIO()
        stream.write, stream.isatty = self.send, lambda: self._terminal
        return stream

    @contextmanager
    def forwarding(self) -> Iterator[None]:
        """In a task or worker: send our log records to the driver."""
        handler = QueueHandler(SimpleNamespace(put_nowait=self.send))
        for name in _OUR_LOGGERS:
            logger = logging.getLogger(name)
            logger.setLevel(self._level)
            logger.addHandler(handler)
            logger.propagate = False
        try:
            yield
        finally:
            for name in _OUR_LOGGERS:
                logging.getLogger(name).removeHandler(handler)
            ray.get(self._mailbox.read.remote("stop"))  # calls arrive in order, so all before it have arrived
