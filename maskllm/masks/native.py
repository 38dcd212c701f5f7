"""Our own mask file: packed bits in safetensors, with a versioned JSON header and a checksum."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from safetensors import safe_open
from safetensors.numpy import save_file

from maskllm.errors import UserError
from maskllm.files import atomic_file, check_version
from maskllm.masks.foreign import reading
from maskllm.masks.mask import PROBE_SIZE, LayerMask, Mask
from maskllm.patterns import Pattern

VERSION = 1
# One key holds everything: safetensors writes several in no fixed order, and equal masks make equal files.
HEADER_KEY = "maskllm_mask"
HEADER_TYPES = {"method": str, "model": str, "weights_changed": bool, "layers": list, "pattern": str | None}

Tensors = dict[str, npt.NDArray[Any]]


def write_native(mask: Mask, path: Path) -> None:
    tensors: Tensors = {name: entry.bits for name, entry in mask.entries.items()}
    tensors |= {f"{name}.probe": e.probe for name, e in mask.entries.items() if e.probe is not None}
    header = {
        "version": VERSION,
        "pattern": None if mask.pattern is None else str(mask.pattern),
        "method": mask.method,
        "model": mask.model,
        "weights_changed": mask.weights_changed,
        "layers": [
            {"name": name, "shape": list(entry.shape), "transposed": entry.transposed}
            for name, entry in mask.entries.items()
        ],
    }
    metadata = {HEADER_KEY: json.dumps(header | {"sha256": _checksum(header, tensors)})}
    with atomic_file(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode
        save_file(tensors, temporary, metadata)
        temporary.chmod(mode)  # safetensors leaves its files readable by their owner alone


def read_native(path: Path) -> Mask:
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
        return _build(header, tensors)


def _build(header: dict[str, Any], tensors: Tensors) -> Mask:
    if not all(isinstance(header[key], kind) for key, kind in HEADER_TYPES.items()) or not header["layers"]:
        raise ValueError("its header is not a mask's")
    pattern = None if header["pattern"] is None else Pattern.parse(header["pattern"])
    mask = Mask(pattern, header["method"], header["model"], header["weights_changed"])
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
        mask.entries[name] = entry
    return mask


def _checksum(header: dict[str, Any], tensors: Tensors) -> str:
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].data)
    return digest.hexdigest()
