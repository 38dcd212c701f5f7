"""CSV and TSV as spreadsheets save them, and Parquet and Arrow."""

import csv
import io
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any, NamedTuple, TextIO

from maskllm.data import streams
from maskllm.data.documents import Broken, Record
from maskllm.data.fields import Fields

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # in a table of one column, a comma is part of the text
_TITLE_LINES = 20
_ROWS = 256


class Header(NamedTuple):
    line: int
    names: tuple[str, ...]
    separator: str
    spaced: bool  # a space follows each separator


def _header(line: str, number: int, separator: str) -> Header:
    cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return Header(
        number, tuple(names), separator if len(cells) > 1 else _NO_SEPARATOR, f"{separator} " in line
    )


def find_header(head: str, fields: Fields) -> Header:
    """The first row that names a text column, below any titles. Failing that, the first row."""
    above: list[Header] = []
    for number, line in enumerate(head.split("\n", _TITLE_LINES)[:_TITLE_LINES], 1):
        if line.lstrip('"').lower().startswith("sep=") or not line.strip(_SEPARATORS + ' "'):
            continue
        ways = sorted((_header(line, number, mark) for mark in _SEPARATORS), key=lambda way: -len(way.names))
        for way in ways:
            # Below a row that is as wide, a cell that reads "text" is data.
            titles = all(sum(map(bool, row.names)) < max(2, len(way.names)) for row in above)
            if titles and fields.layouts(way.names):
                return way
        if not line.lstrip('"').startswith("#"):
            above.append(ways[0])
    return above[0] if above else Header(1, (), ",", False)


def _quoting(head: str, header: Header) -> Any:
    """Spreadsheets quote the cells of a TSV file. Scripts often do not, and then a quotation mark is text."""
    if header.separator != "\t":
        return csv.QUOTE_MINIMAL
    rows = head.split("\n")[header.line :]
    try:
        list(csv.reader(rows, delimiter="\t", skipinitialspace=header.spaced, strict=True))
    except csv.Error as error:
        regular = all(row.count("\t") == len(header.names) - 1 for row in rows[:-1] if row)
        if regular and "expected after" in str(error):
            return csv.QUOTE_NONE
    return csv.QUOTE_MINIMAL


def csv_records(stream: TextIO, head: str, fields: Fields) -> Iterator[Record | Broken]:
    if not head.strip():
        return
    csv.field_size_limit(max(csv.field_size_limit(), streams.MAX_RECORD))
    header = find_header(head, fields)
    try:
        fields.layout(header.names)
    except Broken as error:
        raise Broken(f"{error}, and the first row must name the columns", header.line) from None
    rows = csv.reader(
        (line for line in islice(streams.lines(stream), header.line, None) if line != "\x1a"),
        delimiter=header.separator,
        skipinitialspace=header.spaced,
        quoting=_quoting(head, header),
        strict=True,
    )
    width = len(header.names)
    while True:
        line = header.line + rows.line_num + 1
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            yield Broken(f"a quotation mark is out of place or never closed ({error})", line)
            continue
        if not any(cell.strip() for cell in cells):
            continue
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            reason = (
                f"{len(cells)} cells in {width} columns; text with a separator or line break needs quotes"
            )
            yield Broken(reason, line)
        elif tuple(cell.strip().strip("\ufeff") for cell in cells[:width]) != header.names:  # joined files
            yield Record(line, dict(zip(header.names, cells, strict=False)))


def is_columnar(head: bytes) -> bool:
    return head.startswith((b"PAR1\x15", b"ARROW1\x00", b"\xff\xff\xff\xff"))


def columnar_records(file: IO[bytes], head: bytes, fields: Fields) -> Iterator[Record]:
    """The rows of a Parquet or Arrow file. Only the columns that hold the text are turned into Python."""
    import pyarrow
    import pyarrow.parquet

    def wanted(names: list[str]) -> list[str]:
        return [*fields.layout(tuple(names)).fields, *(["tools"] if "tools" in names else [])]

    row = 1
    try:
        if head.startswith(b"PAR1"):
            parquet = pyarrow.parquet.ParquetFile(file, buffer_size=4 << 20, pre_buffer=False)
            batches = parquet.iter_batches(
                _ROWS, columns=wanted(parquet.schema_arrow.names), use_threads=False
            )
        else:
            file.seek(8 if head.startswith(b"ARROW1") else 0, io.SEEK_SET)  # the file format wraps a stream
            stream = pyarrow.ipc.open_stream(file)
            batches = (batch.select(wanted(stream.schema.names)) for batch in stream)
        for batch in batches:
            for start in range(0, len(batch), _ROWS):
                for record in batch.slice(start, _ROWS).to_pylist():
                    yield Record(row, record)
                    row += 1
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise Broken(streams.damage(error), row) from error
