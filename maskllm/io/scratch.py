"""Temporary folders that the next run clears, if their own process is killed before it can."""

import fcntl
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

_PREFIX, _MARK = "maskllm-", ".maskllm-scratch"


class Scratch:
    """It is deleted when its block ends, or when nothing refers to it any more."""

    def __init__(self, parent: str | None = None) -> None:
        _clear_abandoned(Path(parent or tempfile.gettempdir()))
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        # The system lifts the lock however the process ends. Only a locked folder is marked as ours.
        lock = os.open(self.path, os.O_RDONLY)
        self._delete = weakref.finalize(self, _delete, self.path, lock, os.getpid())
        with suppress(OSError):  # a file system without locks
            fcntl.flock(lock, fcntl.LOCK_EX)
            (self.path / _MARK).touch()

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self._delete()

    def keep(self) -> None:
        (self.path / _MARK).unlink(missing_ok=True)
        self._delete.detach()


def _delete(folder: Path, lock: int, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        shutil.rmtree(folder, ignore_errors=True)
    os.close(lock)


def _clear_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # it is in use, or another user's
            if (folder / _MARK).stat().st_uid == os.getuid():
                lock = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
                finally:
                    os.close(lock)
