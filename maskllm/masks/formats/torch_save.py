"""Files written by `torch.save`, read without running any of their code."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from maskllm.errors import UserError
from maskllm.io.progress import progress_bar
from maskllm.masks.formats.assembler import SUFFIX, Assembler, binary
from maskllm.masks.layer_mask import LayerMask
from maskllm.masks.mask import Mask
from maskllm.masks.mask_file import reading

_CHUNK = 16 << 20


class _Stub:
    """Stands in for each class and function that a file names and that torch does not know to be harmless."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def load_tensors(path: Path) -> Any:
    """The file's containers and tensors, which stay on disk until they are used. Call it inside `reading`."""
    _check_archive(path)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    stubs = [((lambda *_: {}) if name == "collections.defaultdict" else _Stub, name) for name in names]
    try:
        with torch.serialization.safe_globals(stubs):  # type: ignore[arg-type]
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} holds objects that cannot be read without running their code, which is never done. "
            "If you trust it, load it yourself and save only the tensors."
        ) from error


def stored_tensor(value: object, name: str) -> torch.Tensor:
    """Refuse a view that repeats a few stored bytes to claim a huge shape."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or not value.numel():
        raise ValueError(f"{name} is not a plain tensor")
    if value.nbytes > value.untyped_storage().nbytes():
        raise ValueError(f"{name} claims the shape {list(value.shape)}, which is more than is stored")
    return value.detach()


def read_pt(path: Path, model: torch.nn.Module | None) -> Mask:
    """A flat dictionary from `NAME.mask` to zeros and ones in the weight's shape."""
    assembler = Assembler(path, model)
    with reading(path):
        stored = load_tensors(path)
        keys = [key for key in stored if str(key).endswith(SUFFIX)] if isinstance(stored, dict) else []
        if not keys:
            raise UserError(
                f"{path} is no mask dictionary: no key ends in {SUFFIX}. For a Megatron checkpoint or a "
                "sparse model, give its whole folder."
            )
        for key in progress_bar(keys, desc="Reading the mask", unit="layer"):
            tensor = stored_tensor(stored[key], key)
            if tensor.ndim not in (2, 3) and not tensor.all():
                raise ValueError(f"{key} has the shape {list(tensor.shape)}, which is no layer's")
            assembler.add(key.removesuffix(SUFFIX), LayerMask.of(binary(tensor, key)))
        return assembler.finish()


def _check_archive(path: Path) -> None:
    """torch maps the records without looking at their checksums, or at whether they are compressed."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        if any(member.compress_type != zipfile.ZIP_STORED for member in members):
            raise ValueError("its records are compressed, which torch.save never does")
        total = sum(member.file_size for member in members)
        if total > path.stat().st_size:
            raise ValueError("its records claim more bytes than the file has")
        bar: Any = progress_bar(total=total, desc=f"Checking {path.name}", unit="B", unit_scale=True)
        with bar:
            for member in members:
                if member.CRC:  # torch can be told to write none
                    with archive.open(member) as stream:
                        while chunk := stream.read(_CHUNK):
                            bar.update(len(chunk))
