"""CSV and TSV, as spreadsheets and scripts save them."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from itertools import dropwhile, islice
from typing import Any, NamedTuple, TextIO

from maskllm.data.text import streams
from maskllm.data.text.documents import Broken, Record
from maskllm.data.text.fields import Fields

_SEPARATORS = "\t;,|"  # in order of preference, where a header holds several
_NO_SEPARATOR = "\x1f"  # in a table of one column, a comma is part of the text
_TITLE_LINES = 20
_ROWS = 256


class Header(NamedTuple):
    line: int
    names: tuple[str, ...]
    separator: str
    spaced: bool  # a space follows each separator


def _header(line: str, number: int) -> Header:
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    separator = _NO_SEPARATOR
    with suppress(csv.Error):
        separator = sniffer.sniff(line, _SEPARATORS).delimiter
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    names = list(dropwhile(lambda name: not name, map(str.strip, reversed(cells))))[::-1]
    return Header(number, tuple(names), separator, f"{separator} " in line)


def find_header(head: str, fields: Fields) -> Header:
    """The first row that names a text column, below any titles. Failing that, the first row."""
    above: list[Header] = []
    for number, line in enumerate(head.split("\n", _TITLE_LINES)[:_TITLE_LINES], 1):
        if line.lstrip('"').lower().startswith("sep=") or not line.strip(_SEPARATORS + ' "'):
            continue
        row = _header(line[:10_000], number)
        # Below a row that is as wide, a cell that reads "text" is data.
        titles = all(sum(map(bool, title.names)) < max(2, len(row.names)) for title in above)
        if titles and fields.layouts(row.names):
            return row
        if not line.lstrip('"').startswith("#"):
            above.append(row)
    return above[0] if above else Header(1, (), ",", False)


def _look_like_rows(lines: list[str], header: Header) -> bool:
    """Whether each line would be a whole row if quotation marks were text."""
    cells = [line.split(header.separator) for line in lines if line.strip()]
    numbered = header.separator == "\t" or all(row[0].strip().isdigit() for row in cells)
    return numbered and all(len(row) == len(header.names) for row in cells)


def _quoting(head: str, header: Header) -> tuple[Any, tuple[str, ...]]:
    """Spreadsheets quote the cells of a TSV file. Scripts often do not, and then a quotation mark is text."""
    lines = head.split("\n")[header.line :]
    if header.separator != "\t" or not _look_like_rows(lines[:-1], header):
        return csv.QUOTE_MINIMAL, ()
    try:
        rows = list(csv.reader(lines, delimiter="\t", skipinitialspace=header.spaced, strict=True))
    except csv.Error as error:
        return (
            (csv.QUOTE_NONE, ())
            if "expected after" in str(error) or '""' not in head
            else (csv.QUOTE_MINIMAL, ())
        )
    if len(rows) < len(lines) and '""' not in head:  # a spreadsheet doubles the marks inside a cell
        return csv.QUOTE_NONE, ("a quotation runs over several rows, so quotation marks are read as text",)
    return csv.QUOTE_MINIMAL, ()


def csv_records(stream: TextIO, head: str, fields: Fields) -> Iterator[Record | Broken]:
    if not head.strip():
        return
    csv.field_size_limit(max(csv.field_size_limit(), streams.MAX_RECORD))
    header = find_header(head, fields)
    try:
        fields.layout(header.names)
    except Broken as error:
        raise Broken(f"{error}, and the first row must name the columns", header.line) from None
    (quoting, notes), held = _quoting(head, header), []

    def lines() -> Iterator[str]:
        for line in islice(streams.lines(stream), header.line, None):
            if line != "\x1a":
                held.append(line)
                yield line

    rows = csv.reader(
        lines(),
        delimiter=header.separator,
        skipinitialspace=header.spaced,
        quoting=quoting,
        strict=True,
    )
    width = len(header.names)
    while True:
        line = header.line + rows.line_num + 1
        held.clear()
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
            merged = ("quotation marks join lines that look like rows into one cell",)
            merges = len(held) > 1 and _look_like_rows(held, header)
            yield Record(line, dict(zip(header.names, cells, strict=False)), merged if merges else notes)
