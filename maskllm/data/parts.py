"""Reading one file of any format as documents."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from maskllm.config.data import TextOptions
from maskllm.data import streams
from maskllm.data.documents import Broken, Document, Problem, Record
from maskllm.data.fields import Fields
from maskllm.data.json_records import json_records
from maskllm.data.plain_text import plain_text
from maskllm.data.table_records import columnar_records, csv_records, find_header, is_columnar
from maskllm.errors import UserError
from maskllm.storage import Location

FORMATS = {
    **dict.fromkeys(["txt", "text", "raw", "md", "rst"], "text"),
    **dict.fromkeys(["jsonl", "json", "ndjson", "jsonlines"], "json"),
    **dict.fromkeys(["csv", "tsv", "tab"], "table"),
    **dict.fromkeys(["parquet", "arrow"], "columnar"),
}
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
HASHED = 1 << 30  # bytes; a larger file is known by its size and date
_HOPELESS = 1000  # broken records at the start of a file, after which --skip-bad gives up

Item = Document | Problem


def format_of(name: str) -> str | None:
    return FORMATS.get(os.path.splitext(_COMPRESSED.sub("", name.lower()))[1][1:])


@dataclass
class File:
    name: str  # as the user would write it
    location: Location
    size: int
    _raw: streams.RawFile | None = None

    @property
    def position(self) -> int:
        """How much of `size` has been read."""
        return self._raw.position if self._raw else 0

    def identity(self) -> str:
        """Changes with the content, and not with a local file's path or date, which a job upload changes."""
        if self.location.is_local and self.size > HASHED:
            return f"{self.size} {os.stat(str(self.location)).st_mtime_ns}"
        with streams.RawFile(self.location) as raw:
            if self.location.is_local:
                return hashlib.file_digest(raw, "sha256").hexdigest()
            return f"{self.location} {self.size} {hashlib.sha256(raw.read(1 << 20) or b'').hexdigest()}"

    def read(self, options: TextOptions, verbatim: bool = False) -> Generator[Item, None, None]:
        fields, unit = Fields(options.text_field, options.prompt_field), "line"
        try:
            head = streams.read_head(self.location)
            if is_columnar(head) or (head and format_of(self.name) == "columnar"):
                unit = "row"
                with self.location.open() as file:
                    yield from to_documents(columnar_records(file, head, fields), fields, self.name, unit)
                return
            encoding = streams.detect_encoding(head, options.encoding)
            start = streams.decode_head(head, encoding)
            if encoding == "cp1252" and not options.encoding:
                notice = f"{self.name} is not UTF-8, and is read as Windows-1252. If not, pass --encoding."
                yield Problem(notice, "notice")
            self._raw = streams.RawFile(self.location)
            with self._raw, streams.open_text(self._raw, encoding) as stream:
                records: Iterable[Record | Document | Broken]
                match _text_format(self.name, start, fields):
                    case "json":
                        records = json_records(stream, start)
                    case "table":
                        records = csv_records(stream, start, fields)
                    case _:
                        records = plain_text(stream, verbatim)
                items = to_documents(records, fields, self.name, unit)
                yield from map(_composed, items) if streams.is_decomposed(start) else items
        except Broken as error:
            yield Problem(f"{self.name}, {unit} {error.line or 1}: {error}.")
        except UserError as error:
            yield Problem(
                str(error) if self.location.name in str(error) else f"{self.name}: {error}", "fatal"
            )
        finally:
            self._raw = None


def _text_format(name: str, head: str, fields: Fields) -> str:
    """Notepad adds .txt to a JSON file's name, and Excel's "Unicode text" is a TSV file."""
    named = format_of(name)
    if named in ("json", "table"):
        return named
    if re.match(r'\s*(\[\s*)?\{\s*"', head):
        return "json"
    first = head[:2000].partition("\n")[0]
    header = find_header(first, fields)
    is_header = len(header.names) > 1 and (header.separator == "\t" or " " not in first)
    return "table" if is_header and fields.layouts(header.names) else "text"


def _composed(item: Item) -> Item:
    """Tokenizers learned their words with the accents on the letters."""
    if isinstance(item, Problem):
        return item
    compose = partial(unicodedata.normalize, "NFC")
    messages = item.messages and [{**turn, "content": compose(turn["content"])} for turn in item.messages]
    return item._replace(
        text=compose(item.text), prompt=item.prompt and compose(item.prompt), messages=messages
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
