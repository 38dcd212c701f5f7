"""One writer for a folder, on a disk or in an object store, with no lock left behind by a killed run.

Object stores have no locks, so the writer keeps rewriting a small file. A newcomer takes the folder over if
that file stops changing, or at once if it names a process of this machine that is gone.
"""

import json
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from maskllm.errors import UserError
from maskllm.io.files import LEASE, is_partial, naming_a_full_disk
from maskllm.io.storage import Location

log = logging.getLogger(__name__)

BEAT_SECONDS = 5.0
SILENT_BEATS = 9  # a writer that misses so many in a row is taken for dead
_SETTLE_SECONDS = 0.5  # of two runs that claim a free folder together, the earlier must see the later's file


def holder(folder: Location) -> dict[str, Any] | None:
    """What the folder's writer last wrote about itself."""
    file = folder / LEASE
    try:
        record = json.loads(file.read_bytes()) if file.exists() else None
    except (FileNotFoundError, ValueError):
        return None
    return record if isinstance(record, dict) and "id" in record else None


@contextmanager
def writing(folder: Location) -> Iterator[str]:
    """Be the folder's one writer, after clearing what a killed one left. A refusal leaves nothing behind."""
    existed = folder.exists()
    try:
        with naming_a_full_disk(folder), exclusive(folder) as writer:
            for child in folder.children():
                if is_partial(child.name) and LEASE not in child.name:
                    child.delete()
            yield writer
    finally:
        with suppress(OSError):
            if not existed and not folder.children():
                folder.delete()


@contextmanager
def exclusive(folder: Location) -> Iterator[str]:
    """Hold the folder for the block, and give the id that `holder` shows meanwhile."""
    _require_free(folder)
    me: dict[str, Any] = {
        "id": secrets.token_hex(8),
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "pid_space": _pid_space(),
    }
    _write(folder, me)
    done = threading.Event()
    beating = threading.Thread(target=_beat, args=(folder, me, done), daemon=True)
    try:
        time.sleep(_SETTLE_SECONDS)
        if rival := _rival(folder, me):
            raise _in_use(folder, rival)
        beating.start()
        yield me["id"]
    finally:
        done.set()
        if beating.is_alive():
            beating.join()
        with suppress(OSError):  # a file that stays only delays the next run
            if not _rival(folder, me):
                (folder / LEASE).delete()


@contextmanager
def serving(folder: Location, writer: str) -> Iterator[None]:
    """For a process that writes on the holder's behalf: it ends at once if the holder dies or is replaced."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(BEAT_SECONDS / (10 if folder.is_local else 1)):
            with suppress(OSError):
                if (now := holder(folder)) and (now["id"] != writer or _is_gone(now)):
                    os._exit(2)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _require_free(folder: Location) -> None:
    other = holder(folder)
    if other is None or _is_gone(other):
        return
    patience = BEAT_SECONDS * SILENT_BEATS
    log.info("Another run was writing %s. Waiting up to %.0f s to see whether it lives.", folder, patience)
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        time.sleep(BEAT_SECONDS / 10)
        now = holder(folder)
        if now is None:
            return
        if now != other:
            raise _in_use(folder, now)


def _is_gone(other: dict[str, Any]) -> bool:
    if other.get("pid_space") != _pid_space():
        return False
    try:
        return bool(psutil.Process(other["pid"]).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


def _pid_space() -> str:
    """Equal for two processes only if they mean the same by a pid. Containers may share a host name."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _beat(folder: Location, me: dict[str, Any], done: threading.Event) -> None:
    while not done.wait(BEAT_SECONDS):
        with suppress(OSError):  # the next beat tries again
            if rival := _rival(folder, me):
                # This process was silent for too long. It must not write again, not even to tidy up.
                log.error("error: %s", _in_use(folder, rival))
                os._exit(2)
            _write(folder, me)


def _write(folder: Location, me: dict[str, Any]) -> None:
    (folder / LEASE).write_bytes(json.dumps({**me, "beat": time.time()}).encode())


def _rival(folder: Location, me: dict[str, Any]) -> dict[str, Any] | None:
    record = holder(folder)
    return record if record and record["id"] != me["id"] else None


def _in_use(folder: Location, other: dict[str, Any]) -> UserError:
    return UserError(
        f"Another run is writing {folder} (process {other.get('pid')} on {other.get('host')}). "
        "Stop it, or choose another --out."
    )
