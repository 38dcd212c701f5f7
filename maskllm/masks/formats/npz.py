"""The compressed `.npz` that the MaskLLM authors publish: `NAME.mask` -> packed bits, and nothing else."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from maskllm.errors import UserError
from maskllm.masks.formats.assembler import SUFFIX, Assembler
from maskllm.masks.layer_mask import LayerMask
from maskllm.masks.mask import Mask
from maskllm.masks.mask_file import reading

NPZ_FILE = "mask.npz"
# With no model to bound it, an archive may grow this much. Real masks grow 1.6 times.
MAX_INFLATION = 20
ALWAYS_READ = 64 << 20
MAX_HEADER = 1024


def write_npz(mask: Mask, path: Path) -> None:
    arrays = {name + SUFFIX: entry.bits for name, entry in mask.entries.items()}
    with path.open("wb") as file:  # given a name, NumPy would add its own suffix
        np.savez_compressed(file, **arrays)  # type: ignore[arg-type]


def read_npz(path: Path, model: torch.nn.Module | None) -> Mask:
    """The archive holds no shapes. Without `model` the layers stay flat, which is enough to describe them."""
    assembler = Assembler(path, model)
    with reading(path), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        limit = max(ALWAYS_READ, MAX_INFLATION * path.stat().st_size)
        if model is not None:
            limit = sum(p.numel() // 8 + MAX_HEADER for p in model.parameters()) + ALWAYS_READ
        if (size := sum(member.file_size for member in members)) > limit:
            fix = "Give its model with --model." if model is None else "Use the model that it was made for."
            raise UserError(f"{path} would unpack to {size:,} bytes, and the limit is {limit:,}. {fix}")
        for member in members:
            key = member.filename.removesuffix(".npy")
            if not key.endswith(SUFFIX):
                raise UserError(f"{path} is no mask: it holds {key!r}, not NAME{SUFFIX}. Check the path.")
            _add(assembler, key.removesuffix(SUFFIX), _read_bits(archive, member))
        return assembler.finish()


def _read_bits(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> npt.NDArray[np.uint8]:
    """Not `np.load`, which allocates whatever a header claims."""
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{member.filename} is compressed in a way that NumPy never uses")
    with archive.open(member) as stream:
        npy: Any = np.lib.format  # its type stubs are incomplete
        old = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream, max_header_size=MAX_HEADER)
        size = member.file_size - stream.tell()
        if dtype != np.uint8 or shape != (size,) or not size:
            raise ValueError(f"{member.filename} says {dtype} {list(shape)}, not {size} bytes of packed bits")
        bits = np.frombuffer(stream.read(size), np.uint8)  # reaching the end checks the CRC
    if bits.size != size:
        raise ValueError(f"{member.filename} is cut short")
    return bits


def _add(assembler: Assembler, name: str, bits: npt.NDArray[np.uint8]) -> None:
    if (bits == 0xFF).all():
        return
    layers = assembler.layers
    shape = tuple(assembler.mask.layer_named(name, layers).weight.shape) if layers else (8 * bits.size,)
    entry = LayerMask(bits, shape)
    padding = 8 * bits.size - entry.size
    if not 0 <= padding < 8 or int(bits[-1]) % (1 << padding):
        raise assembler.mask.another_model(f"it has {8 * bits.size:,} bits for {name} {list(shape)}")
    assembler.add(name, entry)
