"""Our own mask file: packed bits in safetensors, with a versioned JSON header and a checksum."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from maskllm.errors import UserError
from maskllm.io.files import check_version
from maskllm.io.storage import Location
from maskllm.masks.layer_mask import PROBE_SIZE, LayerMask
from maskllm.model.patterns import Pattern

VERSION = 1
# One key holds everything: safetensors writes several in no fixed order, and equal masks make equal files.
HEADER_KEY = "maskllm_mask"
HEADER_TYPES = {"method": str, "model": str, "weights_changed": bool, "layers": list, "pattern": str | None}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a parser raises on bad bytes into one message. zipfile and pickle raise a dozen kinds."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise UserError(f"The mask {path} is damaged ({reason}). Copy it again, or make it again.") from error


def write_mask_file(
    file: Location, entries: dict[str, LayerMask], pattern: Pattern | None, facts: Any
) -> None:
    tensors: dict[str, Any] = {name: entry.bits for name, entry in entries.items()}
    tensors |= {f"{name}.probe": e.probe for name, e in entries.items() if e.probe is not None}
    layers = [{"name": k, "shape": list(e.shape), "transposed": e.transposed} for k, e in entries.items()]
    header = {"version": VERSION, "pattern": pattern and str(pattern), **facts, "layers": layers}
    metadata = {HEADER_KEY: json.dumps(header | {"sha256": _checksum(header, tensors)})}
    with file.writing_file() as temporary:
        save_file(tensors, temporary, metadata)


def read_mask_file(path: Path) -> dict[str, Any]:
    """The fields of a `Mask`."""
    # safetensors checks each size in its header against the file's before it allocates anything.
    with reading(path), safe_open(path, "numpy") as file:
        if HEADER_KEY not in (file.metadata() or {}):
            raise UserError(
                f"{path} is a safetensors file, but no mask. Give a mask.safetensors, or the whole folder of "
                "a model that is already sparse."
            )
        header = json.loads(file.metadata()[HEADER_KEY])
        check_version(f"The mask {path}", header["version"], VERSION)
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not iterable)
        if header.pop("sha256") != _checksum(header, tensors):
            raise ValueError("its checksum does not match")
        return _fields(header, tensors)


def _fields(header: dict[str, Any], tensors: dict[str, Any]) -> dict[str, Any]:
    if not all(isinstance(header[key], kind) for key, kind in HEADER_TYPES.items()) or not header["layers"]:
        raise ValueError("its header is not a mask's")
    pattern = None if header["pattern"] is None else Pattern.parse(header["pattern"])
    entries = {}
    for layer in header["layers"]:
        name, shape = layer["name"], tuple(layer["shape"])
        if len(shape) not in (2, 3) or not all(type(n) is int and n > 0 for n in shape):
            raise ValueError(f"{name} has no layer's shape")
        entry = LayerMask(tensors[name], shape, bool(layer["transposed"]), tensors.get(f"{name}.probe"))
        if entry.bits.dtype != np.uint8 or entry.bits.shape != ((entry.size + 7) // 8,):
            raise ValueError(f"the bits of {name} do not fill its shape")
        probe = entry.probe
        if probe is not None and (probe.dtype != np.float32 or probe.shape != (PROBE_SIZE,)):
            raise ValueError(f"the probe of {name} is not {PROBE_SIZE} floats")
        if pattern is not None and shape[-2 if entry.transposed else -1] % pattern.group:
            raise ValueError(f"the inputs of {name} do not divide into groups of {pattern.group}")
        entries[name] = entry
    facts = {key: header[key] for key in ("method", "model", "weights_changed")}
    return facts | {"pattern": pattern, "entries": entries}


def _checksum(header: dict[str, Any], tensors: dict[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].data)
    return digest.hexdigest()
