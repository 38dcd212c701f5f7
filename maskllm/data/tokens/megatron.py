"""Megatron's indexed data sets, PREFIX.bin and PREFIX.idx, read in place."""

import hashlib
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskllm.data.text.streams import refuse_lfs_pointer
from maskllm.data.tokens.corpus import Chain, Corpus
from maskllm.errors import UserError
from maskllm.io.digest import digest
from maskllm.io.storage import Location

_MAGIC = b"MMIDIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, document boundaries
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4"}
_BLOCK = 1 << 20  # entries of the index that are checked at a time


def open_megatron(prefix: str, vocabulary: int | None = None) -> Corpus:
    """A data set, or the pair PREFIX_inputs_document and PREFIX_targets_document as examples."""
    if Location(f"{prefix}.idx").exists() or not Location(f"{prefix}_inputs_document.idx").exists():
        return _open(prefix, vocabulary)
    prompts, targets = (_open(f"{prefix}_{side}_document", vocabulary) for side in ("inputs", "targets"))
    if len(prompts.ends) != len(targets.ends):
        raise UserError(
            f"{prefix} has {len(prompts.ends):,} inputs and {len(targets.ends):,} targets. "
            "They must match entry for entry, so preprocess both from one file."
        )

    def pair(entry: int) -> NDArray[Any]:
        prompt, target = (x.tokens[x.start_of(entry) : x.start_of(entry + 1)] for x in (prompts, targets))
        return np.concatenate([~prompt, target])  # the prompt is not scored

    ends, fingerprint = prompts.ends[:] + targets.ends[:], digest(prompts.fingerprint, targets.fingerprint)
    return Corpus(prefix, fingerprint, Chain(np.r_[0, ends], pair), ends, examples=True)


def _damaged(prefix: str, reason: str) -> UserError:
    return UserError(f"{prefix}.idx is damaged: {reason}. Restore it, or preprocess the text again.")


def _fetch(name: str) -> Path:
    if not Location(name).exists() or Location(name).is_folder():
        raise UserError(f"{name} is missing. A Megatron data set needs both its .bin and its .idx file.")
    with (path := Location(name).fetch()).open("rb") as file:
        refuse_lfs_pointer(name, file.read(100))
    return path


def _header(prefix: str, index: Path) -> tuple[np.dtype[Any], int, int]:
    with index.open("rb") as file:
        start = file.read(_HEADER.size)
    if start.startswith(b"TNTIDX"):
        raise UserError(
            f"{prefix}.idx has Megatron's old layout. Preprocess it again with --dataset-impl mmap."
        )
    if len(start) < _HEADER.size or not start.startswith(_MAGIC):
        raise _damaged(prefix, "it does not start with Megatron's header")
    _, version, code, sequences, boundaries = _HEADER.unpack(start)
    if version != 1:
        raise UserError(f"{prefix}.idx has version {version}, and only 1 is read. Preprocess it again.")
    if code not in _TYPES:
        raise _damaged(prefix, f"its type code {code} is not that of whole numbers, as tokens are")
    # Sizes are compared before anything is mapped, so that a header cannot make us allocate.
    size, expected = index.stat().st_size, _HEADER.size + 12 * sequences + 8 * boundaries
    if size not in (expected, expected + sequences):  # multimodal sets add a byte for each sequence
        raise _damaged(prefix, f"its header asks for {expected:,} bytes, and it has {size:,}")
    if not sequences or boundaries < 2:
        raise UserError(f"{prefix}.idx lists no documents. Preprocess the text again.")
    return np.dtype(_TYPES[code]), sequences, boundaries


def _open(prefix: str, vocabulary: int | None) -> Corpus:
    index, binary = _fetch(f"{prefix}.idx"), _fetch(f"{prefix}.bin")
    dtype, sequences, boundaries = _header(prefix, index)
    lengths = np.memmap(index, "<i4", "r", _HEADER.size, sequences)
    offsets = np.memmap(index, "<i8", "r", _HEADER.size + 4 * sequences, sequences)
    firsts = np.memmap(index, "<i8", "r", _HEADER.size + 12 * sequences, boundaries)
    total = 0
    for start in range(0, sequences, _BLOCK):
        block = lengths[start : start + _BLOCK].astype(np.int64)
        ends = total + np.cumsum(block)
        if block.min() < 0 or (offsets[start : start + _BLOCK] != (ends - block) * dtype.itemsize).any():
            raise _damaged(prefix, "the lengths and the offsets of its sequences disagree")
        total = int(ends[-1])
    blocks = (firsts[start : start + _BLOCK + 1] for start in range(0, boundaries, _BLOCK))
    if firsts[0] != 0 or firsts[-1] != sequences or any((part[1:] < part[:-1]).any() for part in blocks):
        raise _damaged(prefix, "its documents are not in order")
    if binary.stat().st_size != total * dtype.itemsize or not total:
        raise UserError(
            f"{prefix}.bin has {binary.stat().st_size:,} bytes, and its index lists "
            f"{total * dtype.itemsize:,}. One of them is truncated or of another data set, so restore both."
        )
    tokens = np.memmap(binary, dtype, "r")
    with index.open("rb") as file:
        fingerprint = hashlib.file_digest(file, "sha256")
    for place in np.linspace(0, total - 1, 256, dtype=np.int64):  # a .bin can be terabytes
        fingerprint.update(tokens[place : place + 4096].tobytes())
    return Corpus(
        prefix,
        fingerprint.hexdigest()[:16],
        _Tokens(prefix, tokens, vocabulary),
        _Ends(lengths, offsets, dtype.itemsize, firsts[1:]),
        joiner="as preprocessed",
        bos="as preprocessed",
        sequence_ends=_Ends(lengths, offsets, dtype.itemsize, None),
    )


class _Tokens:
    """The files have no checksum and name no tokenizer, so each id is checked as it is read."""

    def __init__(self, prefix: str, ids: NDArray[Any], vocabulary: int | None) -> None:
        self._prefix, self._ids, self._limit = prefix, ids, vocabulary or 2**31

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, span: slice, /) -> NDArray[Any]:
        ids = np.array(self._ids[span], dtype=np.int64)
        if len(wrong := ids[(ids < 0) | (ids >= self._limit)]):
            raise UserError(
                f"{self._prefix}.bin holds the token {wrong[0]}, and the tokenizer's ids are 0 to "
                f"{self._limit - 1}. It is damaged or from another tokenizer: preprocess with this model's."
            )
        return ids


class _Ends:
    """Where sequences end, or with `stops` documents, worked out from the mapped index."""

    def __init__(
        self, lengths: NDArray[Any], offsets: NDArray[Any], width: int, stops: NDArray[Any] | None
    ) -> None:
        self._lengths, self._offsets, self._width, self._stops = lengths, offsets, width, stops

    def __len__(self) -> int:
        return len(self._lengths if self._stops is None else self._stops)

    def __getitem__(self, span: slice, /) -> NDArray[Any]:
        last = np.arange(*span.indices(len(self))) if self._stops is None else self._stops[span] - 1
        return np.where(last < 0, 0, self._offsets[last] // self._width + self._lengths[last])
