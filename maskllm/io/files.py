"""Writing local files so that nothing is lost or left half-written."""

import errno
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from maskllm.errors import UserError

LEASE = ".writer.json"  # in a folder that is being written
NEXT = ".maskllm-next"  # in such a folder, the result that is to replace what it holds
PARTIAL = ".partial"


class DiskFull(UserError, OSError):
    """Trying again will not help until the user makes room."""


def is_disk_full(error: BaseException | None) -> bool:
    """By its text, since libraries written in Rust raise types of their own."""
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))


@contextmanager
def naming_a_full_disk(place: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or not is_disk_full(error):
            raise
        raise DiskFull(
            f"Cannot write {place}: its disk is full. Make room, and run the same command again."
        ) from error


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "maskllm"


def is_partial(name: str) -> bool:
    """Whether a name is one of our temporary ones, which a killed process may leave behind."""
    return name.startswith(".") and name.endswith(PARTIAL)


def is_working_file(name: str) -> bool:
    return name in (LEASE, NEXT) or is_partial(name)


def _beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}{PARTIAL}")


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` if the block succeeds."""
    with naming_a_full_disk(path):
        temporary = _beside(path)
        temporary.touch()
        mode = temporary.stat().st_mode
        temporary.unlink()
        try:
            yield temporary
            # safetensors ignores the umask, and others on a shared volume could not read the file.
            temporary.chmod(mode)
            with temporary.open("rb") as written:
                os.fsync(written.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder, which replaces all of `path` if the block succeeds."""
    path = path.resolve()
    temporary, old = _beside(path), _beside(path)
    temporary.mkdir()
    try:
        with naming_a_full_disk(path):
            yield temporary
        if path.exists():
            path.rename(old)
        temporary.rename(path)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Restore it, or make it again.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object. Restore it, or make it again.")
    return content


def check_version(what: str, found: object, supported: int) -> int:
    """Return a stored format's version, unless it is none or newer than this release reads."""
    text = str(found)
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) > 0):
        raise UserError(f"{what} has no valid format version ({text[:20]!r}). Restore it, or make it again.")
    if int(text) > supported:
        raise UserError(
            f"{what} has format version {text}, and this release reads up to {supported}. Upgrade maskllm."
        )
    return int(text)
