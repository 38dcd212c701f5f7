"""Writing local files so that nothing is lost or left half-written."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from maskllm.errors import UserError

_PARTIAL = ".partial"


def is_partial(name: str) -> bool:
    """Whether a name is one of our temporary ones, which a killed process may leave behind."""
    return name.startswith(".") and name.endswith(_PARTIAL)


def _beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}{_PARTIAL}")


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` if the block succeeds."""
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
    """Yield an empty folder, which replaces all of `path` on success. Call `require_output` first."""
    path = path.resolve()
    temporary, old = _beside(path), _beside(path)
    temporary.mkdir()
    try:
        yield temporary
        if path.exists():
            path.rename(old)
        temporary.rename(path)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def require_output(path: Path, marker: str) -> None:
    """Refuse an output folder unless it is missing, empty, or ours, which the file named `marker` shows."""
    nearest = next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())
    if not nearest.is_dir():
        raise UserError(f"{nearest} is a file, not a folder. Choose another --out.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"{nearest} cannot be written to. Choose another --out.")
    if path.exists() and not (path / marker).exists():
        others = sorted(child.name for child in path.iterdir() if not is_partial(child.name))
        if others:
            raise UserError(
                f"{path} already holds something else ({', '.join(others[:3])}). Choose a new or empty --out."
            )


def write_json(path: Path, content: object) -> None:
    with atomic_file(path) as temporary:
        temporary.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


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
