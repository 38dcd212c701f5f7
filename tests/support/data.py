"""Writing the files that the data tests read."""

import json
import struct
from pathlib import Path

import numpy as np

from maskllm.config.data import DataOptions
from maskllm.data.text.sources import find_sources
from maskllm.data.tokens.writer import StoreWriter, in_place
from maskllm.io.storage import Location

CHATML = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content | trim }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def options(*data, **settings):
    return DataOptions(data=tuple(map(str, data)), **settings)


def jsonl(path, records):
    records = [{"text": record} if isinstance(record, str) else record for record in records]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def store_writer(out, settings, tokenizer):
    (source,) = find_sources(settings.data)
    return StoreWriter(source, settings, tokenizer, Location(out), settings.max_tokens)


def write_store(out, settings, tokenizer):
    """What `prepare` does, in this process."""
    writer = store_writer(out, settings, tokenizer)
    if not writer.finished:
        writer.write(in_place(writer))
    return out


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def megatron(prefix, sequences, dtype="<u2", code=8, firsts=None):
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    offsets = (np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize
    firsts = np.array(firsts or range(len(sequences) + 1), "<i8")
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, len(lengths), len(firsts))
    index = header + lengths.tobytes() + offsets.astype("<i8").tobytes() + firsts.tobytes()
    Path(f"{prefix}.idx").write_bytes(index)
    Path(f"{prefix}.bin").write_bytes(np.concatenate(sequences).astype(dtype).tobytes())
    return prefix


def everything(samples):
    return samples.batch(0, len(samples))
