"""Parquet and Arrow."""

import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

from maskllm.data.text import streams
from maskllm.data.text.documents import Record
from maskllm.data.text.fields import Fields

ROWS = 256  # turned into Python at a time


def is_columnar(head: bytes) -> bool:
    return head.startswith((b"PAR1\x15", b"ARROW1\x00", b"\xff\xff\xff\xff"))


def columnar_records(file: IO[bytes], head: bytes, fields: Fields) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    row = 0
    try:
        if head.startswith(b"PAR1"):
            parquet = pyarrow.parquet.ParquetFile(file, buffer_size=4 << 20, pre_buffer=False)
            columns = _wanted(parquet.schema_arrow, fields)
            batches = parquet.iter_batches(ROWS, columns=columns, use_threads=False)
        else:
            file.seek(8 if head.startswith(b"ARROW1") else 0)  # the file format wraps a stream
            batches = pyarrow.ipc.open_stream(file)
        for row, value in enumerate(python_rows(batches, fields), 1):
            yield Record(row, value)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise streams.damaged(error, row + 1) from error


def python_rows(batches: Iterable[Any], fields: Fields) -> Iterator[dict[str, Any]]:
    """The rows of Arrow tables or batches, as they would be read from JSON."""
    for whole in batches:
        batch = whole.select(_wanted(whole.schema, fields))
        kinds = {field.name: field.type for field in batch.schema}
        for start in range(0, len(batch), ROWS):
            for row in batch.slice(start, ROWS).to_pylist():
                yield {name: _as_json(value, kinds[name]) for name, value in row.items()}


def _wanted(schema: Any, fields: Fields) -> list[str]:
    """Running text needs only its own column. Any column may belong to an example."""
    layout = fields.layout(tuple(schema.names))
    if fields.is_running_text(layout) and "string" in str(schema.field(layout.text).type).partition("<")[0]:
        return layout.fields
    return list(schema.names)


def _as_json(value: Any, kind: Any) -> Any:
    """Arrow keeps irregular values as JSON text, and gives each object the fields of all others, as nulls."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return None if value is None else json.loads(value)
    if isinstance(value, dict):
        return {name: _as_json(inner, kind[name].type) for name, inner in value.items() if inner is not None}
    if isinstance(value, list) and hasattr(kind, "item_type"):  # a map
        return {name: _as_json(inner, kind.item_type) for name, inner in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_json(inner, kind.value_type) for inner in value]
    return value
