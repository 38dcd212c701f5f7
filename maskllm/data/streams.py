"""From a file's bytes to its characters: compression and encoding are found in the content."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, TextIO, cast

from maskllm.data.documents import Broken
from maskllm.errors import UserError
from maskllm.storage import Location

MAX_RECORD = 256_000_000  # characters in one JSON record or table row
DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, UnicodeError)  # what a damaged stream raises

_HEAD = 256 << 10
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1e]")
_WESTERN = "ÀÁÂÃÄÅÆÇÈÉÊËÍÎÏÑÓÔÕÖØÚÜßàáâãäåæçèéêëìíîïñòóôõöøùúûüœ€£¥©®™°±µ·½×§«»¡¿ºª…•–—‘’“”„\xa0"  # noqa: RUF001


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


def decompressed(raw: RawFile, buffer_size: int) -> IO[bytes]:
    stream = io.BufferedReader(raw, buffer_size)
    magic = stream.peek(10)[:10]
    if magic.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], gzip.open(stream))
    if magic.startswith(b"BZh") and magic[4:] in (b"1AY&SY", b"\x17rE8P\x90"):
        return bz2.open(stream)
    if magic.startswith(b"\xfd7zXZ\x00"):
        return lzma.open(stream)
    if magic.startswith(b"\x28\xb5\x2f\xfd") or magic[1:4] == b"\x2a\x4d\x18":  # a frame, or a skippable one
        import pyarrow

        return io.BufferedReader(pyarrow.CompressedInputStream(stream, "zstd"))
    return stream


def read_head(location: Location) -> bytes:
    """The start of the content, or what is left of it: damage is reported by the reader, with its line."""
    head = bytearray()
    with RawFile(location) as raw:
        stream = decompressed(raw, _HEAD)
        try:
            while len(head) < _HEAD and (block := stream.read(4096)):
                head += block
        except DAMAGE as error:
            if not head:
                raise Broken(damage(error), 1) from error
    return bytes(head)


def damage(error: Exception) -> str:
    return f"the file is truncated or damaged from here on ({error})"


def detect_encoding(head: bytes, given: str) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if given:
        return given
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) / 8, 8 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    with suppress(UnicodeDecodeError):
        codecs.getincrementaldecoder("utf-8")().decode(head)
        return "utf-8"
    # Excel and Notepad write this in Western Europe and America. Anything less sure is left to --encoding.
    runs = re.findall(rb"[\x80-\xff]+", head)
    western = all(len(run) < 4 and set(run.decode("cp1252", "replace")) <= set(_WESTERN) for run in runs)
    return "cp1252" if western and head.decode("utf-8", "ignore").isascii() else "utf-8"


def decode_head(head: bytes, encoding: str) -> str:
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise Broken("this is an archive or an office file; unpack it, or save it as CSV or text", 1)
    text = re.sub(r"\r\n?", "\n", head.decode(encoding, "replace"))
    if head.startswith(b"%PDF-") or len(_CONTROLS.findall(text)) > max(3, len(text) / 50):
        raise Broken("this is not text, JSON, CSV, Parquet or Arrow; --encoding names a rare encoding", 1)
    return text


def is_decomposed(head: str) -> bool:
    """Whether every accent is a character of its own, as some macOS programs save them."""
    text = re.sub(r"\\u([0-9a-fA-F]{4})", lambda escape: chr(int(escape[1], 16)), head)
    return unicodedata.is_normalized("NFD", text) and not unicodedata.is_normalized("NFC", text)


def open_text(raw: RawFile, encoding: str) -> TextIO:
    """Any line end is read as a line feed."""
    buffer_size = _HEAD if raw.location.is_local else 8 << 20  # each read from an object store is a request
    return io.TextIOWrapper(decompressed(raw, buffer_size), encoding=encoding, errors="surrogateescape")


def lines(stream: TextIO, limit: int | None = None) -> Iterator[str]:
    """Whole lines, or with `limit` long ones in parts. Damage raises `Broken` with its line."""
    number = 1
    try:
        while line := stream.readline(limit or MAX_RECORD + 1):
            if len(line) > MAX_RECORD:
                raise Broken(too_long(), number)
            yield line
            number += line.endswith("\n")
    except UserError:
        raise
    except DAMAGE as error:
        raise Broken(damage(error), number) from error


def too_long() -> str:
    return f"a record longer than the limit of {MAX_RECORD:,} characters, at which reading ends"
