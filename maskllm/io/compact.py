"""Safetensors files whose large tensors are compressed, with no loss. Training state shrinks by a third.

Such a tensor is stored as `NAME#`, which is empty and has its dtype and shape, and as `NAME#0`, `NAME#1` and
so on. Each of those is a zstd frame of `CHUNK` values: a bit for each, set where it is not zero, then the
first bytes of all that are not zero, then their second bytes. Bytes that hold exponents then lie together.
"""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from safetensors import safe_open
from torch import Tensor

from maskllm.io.files import check_version

VERSION = 1
METADATA = {"compact": str(VERSION)}
CHUNK = 1 << 22
FEWEST = 1 << 19  # values of a tensor that is worth it
_MOST_THREADS = 8


def compacted(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """What to store, with `METADATA`. It empties `tensors`, so that their memory is freed as it goes."""
    stored = {}
    with _threads() as pool:
        while tensors:
            name, tensor = tensors.popitem()
            if (tensor := tensor.detach().cpu().contiguous()).numel() < FEWEST:
                stored[name] = tensor
                continue
            stored[f"{name}#"] = tensor.new_empty(0, *tensor.shape)
            frames = pool.map(_compressed, tensor.flatten().split(CHUNK))
            stored |= {f"{name}#{number}": frame for number, frame in enumerate(frames)}
    return stored


class CompactFile(Mapping[str, Tensor]):
    """Reads a tensor when it is asked for. A plain safetensors file opens too."""

    def __init__(self, path: Path) -> None:
        self._file = safe_open(path, "pt")
        self.metadata: dict[str, str] = self._file.metadata() or {}
        check_version(str(path), self.metadata.get("compact", 1), VERSION)
        self._stored = set(self._file.keys())
        self._names = sorted({name.partition("#")[0] for name in self._stored})

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._stored or f"{name}#" in self._stored

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise KeyError(name)
        return self._file.get_tensor(name) if name in self._stored else self.rows(name, slice(None))

    def rows(self, name: str, span: slice) -> Tensor:
        found: Tensor
        if name in self._stored:
            found = self._file.get_slice(name)[span]
            return found
        like = self._file.get_tensor(f"{name}#")
        rows, width = like.shape[1], like.shape[2:].numel()
        start, stop, _ = (width * index for index in span.indices(rows))
        numbers = range(start // CHUNK, max(start, stop - 1) // CHUNK + 1)
        frames = [self._file.get_tensor(f"{name}#{number}") for number in numbers]
        counts = [min(CHUNK, rows * width - number * CHUNK) for number in numbers]
        with _threads() as pool:
            found = torch.cat(list(pool.map(_expanded, frames, counts, repeat(like.itemsize))))
        return found.view(like.dtype)[start % CHUNK :][: stop - start].view(-1, *like.shape[2:])


def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(_MOST_THREADS, torch.get_num_threads()), thread_name_prefix="compact")


def _compressed(values: Tensor) -> Tensor:
    bits = values.view(torch.uint8).numpy().view(f"u{values.itemsize}")
    planes = bits[present := bits != 0].view(np.uint8).reshape(-1, values.itemsize).T
    frame = pa.Codec("zstd", 1).compress(np.concatenate([np.packbits(present), *planes]))
    return torch.from_numpy(np.frombuffer(frame, np.uint8).copy())


def _expanded(frame: Tensor, count: int, itemsize: int) -> Tensor:
    with pa.input_stream(pa.py_buffer(frame.numpy()), "zstd") as stream:
        marks, planes = np.split(np.frombuffer(stream.read(), np.uint8), [-(-count // 8)])
    bits = np.zeros(count, f"u{itemsize}")
    values = np.stack(np.split(planes, itemsize), axis=1).view(bits.dtype)
    bits[np.unpackbits(marks, count=count).view(bool)] = values[:, 0]
    return torch.from_numpy(bits.view(np.uint8))
