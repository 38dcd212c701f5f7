"""The line between the driver and its remote work: text and events come up, a stop request goes down."""

import io
import logging
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray

_OUR_LOGGERS = ("maskllm", "ray_jobs")


@dataclass(frozen=True)
class Finished:
    """What rank 0 sends last."""

    result: Any


class _Mailbox:
    """Items stay pickled: opening one would import torch here, and hold up the line for many seconds."""

    def __init__(self) -> None:
        self.items: list[bytes] = []
        self.stop = False

    def put(self, item: bytes) -> None:
        self.items.append(item)

    def take(self) -> list[bytes]:
        items, self.items = self.items, []
        return items

    def set_stop(self, stop: bool) -> None:
        self.stop = stop

    def get_stop(self) -> bool:
        return self.stop


class Relay:
    """Made on the driver, and passed to tasks and workers as an argument."""

    def __init__(self) -> None:
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}  # it outlives any worker's node
        self._mailbox: Any = ray.remote(num_cpus=0, label_selector=here)(_Mailbox).remote()
        self._terminal = sys.stderr.isatty()
        self._level = logging.getLogger(_OUR_LOGGERS[0]).getEffectiveLevel()
        self._asking: Any = None
        self._stop = False
        self.set_stop(False)  # waits for the actor: work that began before it was up could not be stopped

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

    def set_stop(self, stop: bool) -> None:
        ray.get(self._mailbox.set_stop.remote(stop))

    def send(self, item: Any) -> None:
        self._mailbox.put.remote(pickle.dumps(item))

    def should_stop(self) -> bool:
        """Cheap enough for every step: it never waits, and answers with what an earlier call has brought."""
        if self._asking is not None and ray.wait([self._asking], timeout=0)[0]:
            self._stop, self._asking = ray.get(self._asking), None
        if self._asking is None:
            self._asking = self._mailbox.get_stop.remote()
        return self._stop

    def stderr(self) -> io.StringIO:
        """A stream that ends in the driver's stderr, for progress bars."""
        return _Text(self, self._terminal)

    @contextmanager
    def forwarding(self) -> Iterator[None]:
        """In a task or worker: send our log records to the driver."""
        handler = _Records(self)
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
            ray.get(self._mailbox.get_stop.remote())  # calls arrive in order, so all before it have arrived


class _Records(logging.Handler):
    def __init__(self, relay: Relay) -> None:
        super().__init__()
        self.relay = relay

    def emit(self, record: logging.LogRecord) -> None:
        self.relay.send(
            logging.LogRecord(record.name, record.levelno, "", 0, self.format(record), None, None)
        )


class _Text(io.StringIO):
    def __init__(self, relay: Relay, terminal: bool) -> None:
        super().__init__()
        self.relay, self.terminal = relay, terminal

    def write(self, text: str) -> int:
        self.relay.send(text)
        return len(text)

    def isatty(self) -> bool:
        return self.terminal
