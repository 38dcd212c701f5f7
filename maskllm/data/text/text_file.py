"""Reading one file of any format as documents."""

import hashlib
import os
import re
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass

from maskllm.data.text import streams
from maskllm.data.text.arrow_records import columnar_records, is_columnar
from maskllm.data.text.documents import Broken, Document, Problem, Record
from maskllm.data.text.fields import Fields
from maskllm.data.text.json_records import json_records
from maskllm.data.text.plain_text import plain_text
from maskllm.data.text.table_records import csv_records
from maskllm.errors import UserError
from maskllm.io.storage import Location
from maskllm.io.terminal import printable

FORMATS = {
    **dict.fromkeys(["txt", "text", "raw", "md", "rst"], "text"),
    **dict.fromkeys(["jsonl", "json", "ndjson", "jsonlines"], "json"),
    **dict.fromkeys(["csv", "tsv", "tab"], "table"),
    **dict.fromkeys(["parquet", "arrow"], "columnar"),
}
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1e]")
HASHED = 1 << 30  # bytes; a larger file is known by its size and date
_HOPELESS = 1000  # broken records at the start of a file, after which --skip-bad gives up

Item = Document | Problem


def stem_of(name: str) -> str:
    """The name without its format and compression."""
    return os.path.splitext(name[: len(_COMPRESSED.sub("", name.lower()))])[0]


def format_of(name: str) -> str | None:
    return FORMATS.get(os.path.splitext(_COMPRESSED.sub("", name.lower()))[1][1:])


@dataclass
class File:
    name: str  # as the user would write it
    location: Location
    _raw: streams.RawFile | None = None

    def __post_init__(self) -> None:
        self._stamp = self.location.stamp()
        self.size = self._stamp.size

    @property
    def position(self) -> int:
        """How much of `size` has been read."""
        return self._raw.position if self._raw else 0

    @property
    def expected_tokens(self) -> float:
        compressed = _COMPRESSED.search(self.name.lower()) or format_of(self.name) == "columnar"
        return self.size / (1.5 if compressed else 4)  # bytes for a token of English

    def identity(self, strict: bool = False) -> str:
        """Changes with the content, and not with a local file's path or date, which a job upload changes.

        Only the start of an object is hashed, so `strict` adds its date.
        """
        if self.location.is_local and self.size > HASHED:
            return f"{self.size} {self._stamp.modified}"
        with streams.RawFile(self.location) as raw:
            if self.location.is_local:
                return hashlib.file_digest(raw, "sha256").hexdigest()
            start = hashlib.sha256(raw.read(1 << 20) or b"").hexdigest()
            return f"{self.location} {self.size} {start}" + f" {self._stamp.modified}" * strict

    def require_unchanged(self) -> None:
        """If the file is as it was when it was found, all who read or hashed it since saw the same bytes."""
        if not self.location.exists() or self.location.stamp() != self._stamp:
            name = printable(self.name)
            raise UserError(f"{name} changed while it was read. Run the command again once it is complete.")

    def read(self, fields: Fields, encoding: str = "", verbatim: bool = False) -> Generator[Item, None, None]:
        unit = "line"
        try:
            head = streams.read_head(self.location)
            streams.refuse_lfs_pointer(self.name, head)
            if is_columnar(head) or (head and format_of(self.name) == "columnar"):
                unit = "row"
                with self.location.open() as file:
                    yield from to_documents(columnar_records(file, head, fields), fields, self.name, unit)
                return
            encoding = streams.detect_encoding(head, encoding)
            start, kind = _require_text(head, encoding), format_of(self.name)
            if kind not in ("json", "table"):
                _require_prose(self.name, start, fields)
            self._raw = streams.RawFile(self.location)
            with self._raw, streams.open_text(self._raw, encoding) as stream:
                records: Iterable[Record | Document | Broken]
                match kind:
                    case "json":
                        records = json_records(stream)
                    case "table":
                        records = csv_records(stream, start, fields)
                    case _ if fields.prompts:
                        lines = enumerate(streams.lines(stream), 1)
                        records = (
                            Record(n, text) for n, line in lines if (text := line.strip("\x1a").strip())
                        )
                    case _:
                        records = plain_text(stream, verbatim)
                yield from to_documents(records, fields, self.name, unit)
        except Broken as error:
            yield Problem(f"{self.name}, {unit} {error.line or 1}: {error}.")
        except UserError as error:
            yield Problem(
                str(error) if self.location.name in str(error) else f"{self.name}: {error}", "fatal"
            )
        finally:
            self._raw = None


def _require_text(head: bytes, encoding: str) -> str:
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")) or head[257:262] == b"ustar":
        raise Broken("this is an archive or an office file; unpack it, or save it as CSV or text")
    text = re.sub(r"\r\n?", "\n", head.decode(encoding, "replace"))
    has_header = text[:512].count("\0") > 3  # as a pickle or a database has, however much text it holds
    if head.startswith(b"%PDF-") or has_header or len(_CONTROLS.findall(text)) > max(3, len(text) / 50):
        raise Broken("this is not text, JSON, CSV, Parquet or Arrow; if it is UTF-16, pass --encoding")
    return text


def _require_prose(name: str, head: str, fields: Fields) -> None:
    """Notepad adds .txt to a JSON file's name, and Excel's "Unicode text" is a TSV file."""
    names = tuple(re.split(r"\t|[,;](?! )", head[:2000].partition("\n")[0]))
    is_records = re.match(r'\s*(\[\s*)?\{\s*"', head) or (len(names) > 1 and fields.layouts(names))
    if is_records and not name.lower().endswith(".md"):
        raise UserError(
            f"{printable(name)} starts as JSON or a table does, and is named as text. End its name in .jsonl "
            "or .csv or, if it is prose, in .md."
        )


def to_documents(
    records: Iterable[Record | Document | Broken], fields: Fields, name: str, unit: str
) -> Iterator[Item]:
    good = broken = 0
    for record in records:
        for item in _parse(record, fields) if isinstance(record, Record) else [record]:
            if isinstance(item, Document):
                good += 1
                yield item
                continue
            broken += 1
            message = f"{name}, {unit} {item.line}: {item}."
            if broken == _HOPELESS and not good:
                raise UserError(
                    f"{message} None of its first {broken:,} records can be read, so check the file."
                )
            yield Problem(message)


def _parse(record: Record, fields: Fields) -> Iterator[Document | Broken]:
    for value in fields.unwrap(record.value):
        try:
            yield fields.document(value, record.line)
        except Broken as error:
            yield Broken(str(error), record.line)
