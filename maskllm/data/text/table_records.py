"""CSV and TSV, as spreadsheets and scripts save them."""

import csv
from collections.abc import Iterator
from itertools import dropwhile, islice
from typing import NamedTuple, TextIO

from maskllm.data.text import streams
from maskllm.data.text.documents import Broken, Record
from maskllm.data.text.fields import Fields

_SEPARATORS = "\t;,|"
_NO_SEPARATOR = "\x1f"  # in a table of one column, a comma is part of the text
_TITLE_LINES = 20


class Header(NamedTuple):
    line: int
    names: tuple[str, ...]
    separator: str
    spaced: bool  # a space follows each separator


def _header(head: str, fields: Fields) -> Header:
    """The first row that names a text column, below any titles. Failing that, the widest row."""
    widest = Header(1, (), ",", False)
    for number, line in enumerate(head.split("\n", _TITLE_LINES)[:_TITLE_LINES], 1):
        above = max(1, sum(map(bool, widest.names)))
        for separator in [each for each in _SEPARATORS if each in line] or _NO_SEPARATOR:
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            names = list(dropwhile(lambda name: not name, map(str.strip, reversed(cells))))[::-1]
            row = Header(number, tuple(names), separator, f"{separator} " in line)
            # Below a row that is as wide, a cell that reads "text" is data.
            if fields.layouts(row.names) and (above == 1 or len(names) > above):
                return row
            if len(names) > len(widest.names) and not line.lstrip('"').startswith("#"):
                widest = row
    return widest


def csv_records(stream: TextIO, head: str, fields: Fields) -> Iterator[Record | Broken]:
    if not head.strip():
        return
    csv.field_size_limit(max(csv.field_size_limit(), streams.MAX_RECORD))
    header = _header(head, fields)
    try:
        fields.layout(header.names)
    except Broken as error:
        raise Broken(f"{error}, and the first row must name the columns", header.line) from None
    width = len(header.names)
    for line, cells in _rows(stream, header):
        if isinstance(cells, str):
            yield Broken(cells, line)
        elif not any(cell.strip() for cell in cells):
            continue
        elif len(cells) < width or any(cell.strip() for cell in cells[width:]):
            fix = "text with a separator or line break needs quotes"
            yield Broken(f"{len(cells)} cells in {width} columns; {fix}", line)
        elif tuple(cell.strip().strip("\ufeff") for cell in cells[:width]) != header.names:  # joined files
            yield Record(line, dict(zip(header.names, cells, strict=False)))


def _rows(stream: TextIO, header: Header) -> Iterator[tuple[int, list[str] | str]]:
    """Each row's line, and its cells or its fault. In a script's TSV file, quotation marks are text."""
    held: list[list[str]] = []  # the row's lines, split at each tab

    def lines() -> Iterator[str]:
        for line in islice(streams.lines(stream), header.line, None):
            if line != "\x1a":
                held.append(line.removesuffix("\n").split("\t"))
                yield line

    def are_rows() -> bool:
        return header.separator == "\t" and all(len(row) == len(header.names) for row in held if row != [""])

    rows = csv.reader(lines(), delimiter=header.separator, skipinitialspace=header.spaced, strict=True)
    while True:
        line = header.line + rows.line_num + 1
        held.clear()
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            fault = f"a quotation mark is out of place or never closed ({error})"
            yield from enumerate(held, line) if are_rows() else [(line, fault)]
        else:
            fault = "quotation marks may join these lines into one cell, or be text; save it as CSV or JSON"
            yield line, fault if len(held) > 1 and are_rows() else cells
