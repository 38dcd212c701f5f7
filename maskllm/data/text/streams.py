"""From a file's bytes to its lines. The content, and not the name, shows compression."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, TextIO

from xopen import xopen

from maskllm.data.text.documents import Broken
from maskllm.errors import UserError
from maskllm.io.storage import Location

MAX_RECORD = 256_000_000  # characters in one JSON record or table row

_HEAD = 256 << 10


class RawFile(io.RawIOBase):
    """Counts the bytes read, and tells a failing disk or network from a damaged file."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.position = 0
        with self._reading():
            self._stream = location.open()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = error.strerror or error
            raise UserError(f"Cannot read {self.location}: {reason}. Check it, and try again.") from error

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with self._reading():
            data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def close(self) -> None:
        if hasattr(self, "_stream"):
            self._stream.close()
        super().close()


def decompressed(raw: RawFile, buffer_size: int) -> BinaryIO:
    stream = io.BufferedReader(raw, buffer_size)
    pzstd = stream.peek(4)[1:4] == b"\x2a\x4d\x18"  # its first frame is one that xopen does not know
    return xopen(stream, "rb", threads=0, format="zst" if pzstd else None)


def read_head(location: Location) -> bytes:
    """The start of the content. Damage past its first bytes is left to the reader, which knows the line."""
    head = b""
    with RawFile(location) as raw:
        stream = decompressed(raw, _HEAD)
        try:
            while len(head) < _HEAD and (block := stream.read(4096)):
                head += block
        except Exception as error:
            if not head:
                raise damaged(error, 1) from error
    return head


def refuse_lfs_pointer(name: str, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{name} is a Git LFS pointer, and not the data. Run `git lfs pull`.")


def detect_encoding(head: bytes, given: str) -> str:
    """A byte-order mark beats `given`. Nothing is guessed."""
    found = json.detect_encoding(head)
    return found if found in ("utf-8-sig", "utf-16", "utf-32") else given or "utf-8"


def open_text(raw: RawFile, encoding: str) -> TextIO:
    """Any line end is read as a line feed."""
    buffer_size = _HEAD if raw.location.is_local else 8 << 20  # each read from an object store is a request
    return io.TextIOWrapper(decompressed(raw, buffer_size), encoding=encoding, errors="surrogateescape")


def lines(stream: TextIO, limit: int | None = None) -> Iterator[str]:
    """Whole lines, or with `limit` long ones in parts. Damage raises `Broken` with its line."""
    number = 1
    try:
        while line := stream.readline(limit or MAX_RECORD + 1):
            require_within_limit(len(line), number)
            yield line
            number += line.endswith("\n")
    except Exception as error:
        raise damaged(error, number) from error


def damaged(error: Exception, line: int) -> Exception:
    """Each decompressor and file format has errors of its own, and all of them mean the same."""
    ours = isinstance(error, UserError | Broken)
    return error if ours else Broken(f"the file is truncated or damaged from here on ({error})", line)


def require_within_limit(size: int, line: int) -> None:
    if size > MAX_RECORD:
        raise Broken(f"a record longer than the limit of {MAX_RECORD:,} characters, so reading ends", line)
