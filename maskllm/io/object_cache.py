"""Local copies of what object stores hold. A copy stays while its objects do, or a process uses it."""

import fcntl
import functools
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from maskllm.io.digest import digest
from maskllm.io.files import atomic_file, cache_folder

_IN_USE = ".maskllm-in-use"  # beside a cached copy; its readers lock it


def cached(
    store: str, url: str, version: str, download: Callable[[Path], None], exists: Callable[[str], bool]
) -> Path:
    """The path at which `download` has put this version of `url`. `exists` asks about other URLs."""
    from filelock import FileLock

    cache = cache_folder() / "objects" / store
    versions = cache / digest(url)
    copy = versions / version / url.rpartition("/")[2]
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{versions}.lock"):  # the workers of one node share one download
        if not copy.exists():
            _drop_deleted(cache, exists)
            _drop_unused(versions)
            with atomic_file(versions / "source") as source:
                source.write_bytes(url.encode())
            download(versions / "partial" / copy.name)
            (versions / "partial").rename(copy.parent)
        _hold(copy.parent)
    return copy


@functools.cache  # once in a process
def _drop_deleted(cache: Path, exists: Callable[[str], bool]) -> None:
    """Remove the copies of objects that are gone, or each restart would leave a checkpoint behind."""
    for source in list(cache.glob("*/source")):
        with suppress(OSError):
            if not exists(source.read_bytes().decode()):
                _drop_unused(source.parent)


@functools.cache
def _hold(copy: Path) -> None:
    """Mark a copy as in use, until this process ends in any way."""
    fcntl.flock(os.open(copy / _IN_USE, os.O_RDWR | os.O_CREAT, 0o666), fcntl.LOCK_SH)


def _drop_unused(versions: Path) -> None:
    """Machines may share the cache, and over NFS a process dies if another deletes what it has mapped."""
    for copy in list(versions.glob("*/")):
        with suppress(BlockingIOError):
            with (copy / _IN_USE).open("ab") as mark:
                fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(copy)
    if not any(versions.glob("*/")):
        shutil.rmtree(versions, ignore_errors=True)
