"""A run's metrics as JSON Lines, as TensorBoard events and, if asked, in Weights & Biases."""

import json
import logging
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from maskllm.errors import UserError
from maskllm.io import files
from maskllm.io.scratch import Scratch
from maskllm.io.storage import Location

log = logging.getLogger(__name__)

VERSION = 1
LINES = "metrics.jsonl"
EVENTS = "tensorboard"
_UPLOAD_SECONDS = 30
_NOT_PLOTTED = ("step", "steps", "seconds_left")
_OF_TRAINING = ("loss", "tokens_per_second", "seconds_left")  # which step 0 does none of


class MetricsWriter:
    """Holds each step once: a step that comes again, after a restart, replaces itself and all after it."""

    def __init__(self, out: Location, local: Path, tracker: Any) -> None:
        self._out, self._local, self._tracker = out, local, tracker
        self._board: SummaryWriter | None = None
        self._step = -1
        self._uploaded = time.monotonic()

    def write(self, event: Mapping[str, Any]) -> None:
        step = event["step"]
        if self._board is None or step <= self._step:
            self._board = self._rewind(step)
        self._step = step
        row = _measured(event)
        with (self._local / LINES).open("ab") as lines:
            lines.write(_line(row))
        plotted = {name: value for name, value in row.items() if name not in _NOT_PLOTTED}
        for name, value in plotted.items():
            self._board.add_scalar(name, value, step)
        if self._tracker is not None:
            self._tracker.log({"step": step, **plotted})
        if time.monotonic() - self._uploaded > _UPLOAD_SECONDS:
            self._upload()

    def complete(self, history: Iterable[Mapping[str, Any]]) -> None:
        """Add the lines that a kill cut off on their way here. The checkpoints kept them."""
        self.close()
        lines = {event["step"]: _line(_measured(event)) for event in history} | self._stored()
        (self._out / LINES).write_bytes(b"".join(lines[step] for step in sorted(lines)))

    def close(self) -> None:
        if self._board is not None:
            self._board.close()
            self._board = None
            self._upload()

    def _stored(self) -> dict[int, bytes]:
        file, lines = self._out / LINES, {}
        for line in file.read_bytes().splitlines() if file.exists() else []:
            with suppress(ValueError):  # torn by a kill
                row = json.loads(line)
                files.check_version(str(file), row.get("version"), VERSION)
                lines[row["step"]] = line + b"\n"
        return lines

    def _rewind(self, step: int) -> SummaryWriter:
        self.close()
        kept = [line for earlier, line in self._stored().items() if earlier < step]
        Location(self._local / LINES).write_bytes(b"".join(kept))
        # TensorBoard reads its files by name, and those of one second need not sort in their order.
        while any((self._local / EVENTS).glob(f"*.tfevents.{int(time.time())}.*")):
            time.sleep(0.05)
        return SummaryWriter(str(self._local / EVENTS), purge_step=step, flush_secs=10)

    def _upload(self) -> None:
        """An object cannot be appended to, so the files are kept here and sent whole."""
        self._uploaded = time.monotonic()
        if self._out.is_local:
            return
        try:
            for path in [self._local / LINES, *(self._local / EVENTS).iterdir()]:
                (self._out / path.relative_to(self._local).as_posix()).write_bytes(path.read_bytes())
        except OSError as error:
            log.warning("Could not upload the metrics, and will try again: %s", error)


def _measured(event: Mapping[str, Any]) -> dict[str, Any]:
    row = {name: value for name, value in event.items() if value is not None and math.isfinite(value)}
    return {name: value for name, value in row.items() if event["step"] or name not in _OF_TRAINING}


def _line(row: Mapping[str, Any]) -> bytes:
    return json.dumps({"version": VERSION, **row}).encode() + b"\n"


@contextmanager
def open_metrics(
    out: Location, project: str, run_id: str, settings: Mapping[str, Any]
) -> Iterator[MetricsWriter]:
    """`project` names a Weights & Biases project, or is empty. A resumed run keeps its `run_id`."""
    with ExitStack() as stack:
        local = out.fetch() if out.is_local else stack.enter_context(Scratch())
        tracker = stack.enter_context(_start_tracker(out, project, run_id, settings)) if project else None
        metrics = MetricsWriter(out, local, tracker)
        stack.callback(metrics.close)
        yield metrics


def _start_tracker(out: Location, project: str, run_id: str, settings: Mapping[str, Any]) -> Any:
    import wandb

    try:
        # Its console capture would upload, and so slow down, the progress bar.
        tracker = wandb.init(
            project=project,
            name=out.name,
            id=run_id,
            resume="allow",
            config=dict(settings),
            settings=wandb.Settings(console="off", quiet=True),
        )
    except wandb.Error as error:
        raise UserError(
            f"Weights & Biases refused the run ({error}). Set WANDB_API_KEY, or WANDB_MODE=offline."
        ) from error
    tracker.define_metric("*", step_metric="step")  # its own counter cannot go back after a restart
    return tracker
