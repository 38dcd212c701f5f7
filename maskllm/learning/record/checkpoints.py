"""Checkpoints that any layout of workers can resume.

A checkpoint is a folder `step-N` with one safetensors file for each worker, and counts once all are there.
A file holds the worker's state, and says which groups of which weights its rows are.
Beside them, `best-N` holds the best mask so far, for the commands that take a mask.
"""

import json
import logging
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from typing import Any, TypeAlias

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from maskllm.config.data import DataOptions
from maskllm.config.prune import PruneOptions
from maskllm.config.schema import options_of
from maskllm.errors import UserError
from maskllm.io.compact import METADATA, CompactFile, compacted
from maskllm.io.files import check_version
from maskllm.io.storage import Location
from maskllm.learning.identity import Identity, require_same, require_steps_left, rescheduled
from maskllm.learning.parallel.layout import Layout, Piece, Shard, assemble
from maskllm.learning.parallel.ranks import Group
from maskllm.learning.prior import Prior
from maskllm.learning.recipes import FULL_MOMENTUM
from maskllm.masks.load import MASK_FILE, WEIGHTS_FILE

log = logging.getLogger(__name__)

VERSION = 4
LONGEST_HEADER = 100_000_000  # bytes; safetensors allows no more
_OF_INPUTS = options_of(DataOptions) | options_of(PruneOptions)
_STEP = re.compile(r"step-(\d+)")
_FILE = re.compile(r"rank-\d+-of-(\d+)\.safetensors")

# For each layout, the tensors that have a row for each of its owned groups.
SavedState: TypeAlias = Mapping[Layout, Mapping[str, Tensor]]


class Checkpoints:
    """Every worker makes the same calls. Only a run of the same `identity` may resume."""

    def __init__(self, folder: Location, identity: Identity, workers: Group, keep: int) -> None:
        self.folder, self.identity, self.workers, self.keep = folder, identity, workers, keep
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: list[Future[None]] = []

    def save(self, step: int, state: SavedState, progress: dict[str, Any]) -> None:
        """Copy the state, and write it while training goes on."""
        self.wait()
        copies = {name: t.to("cpu", copy=True) for tensors in state.values() for name, t in tensors.items()}
        pieces = [asdict(piece) for layout in state for piece in layout.pieces]
        header = json.dumps({"settings": self.identity, "progress": progress, "pieces": pieces})
        self._writing.append(self._writer.submit(self._write, step, copies, header))

    def save_best(self, step: int, gather: Callable[[], Callable[[], Prior]]) -> None:
        """Unless the best mask of `step` is there already, and no other."""
        mine, first = self.folder / f"best-{step:08}", self.workers.rank == 0
        is_there = first and _bests(self.folder) == [mine] and (mine / MASK_FILE).exists()
        build = None if self.workers.any(is_there)[0] else gather()
        if build and first:
            self._writing.append(self._writer.submit(self._write_best, mine, build))

    def wait(self) -> None:
        while self._writing:
            self._writing.pop(0).result()

    def restore(self, state: SavedState) -> dict[str, Any] | None:
        """Fill `state` from the newest good checkpoint and return its progress; None if there is none."""
        steps = self.workers.exchange([(step, _files(step)) for step in _steps(self.folder)])[0]
        progress, passed, damaged = None, [], []
        for step, files in steps:
            mine = files[self.workers.rank :: self.workers.size]
            faults = self.workers.exchange([fault for file in mine if (fault := _fault(file))])
            if files and not any(faults):
                progress = self._read(files, state)
                break
            passed.append(step)
            damaged += [fault for worker in faults for fault in worker]
        if damaged and progress is None:
            raise UserError(
                f"{damaged[0]}, and there is no good checkpoint. Delete {self.folder} to start again."
            )
        if self.workers.rank == 0:
            for fault in damaged:
                log.warning("%s. Going back to the checkpoint before it.", fault)
            for step in passed:  # or their files would mix with those that this run writes for the same step
                step.delete()
        self.workers.any(False)
        return progress

    def _write(self, step: int, tensors: dict[str, Tensor], header: str) -> None:
        name = f"rank-{self.workers.rank:05}-of-{self.workers.size:05}.safetensors"
        tensors = compacted(tensors)
        metadata = METADATA | {"version": str(VERSION), "header": header, "crc32": _checksum(header, tensors)}
        save_tensors(tensors, self.folder / f"step-{step:08}" / name, metadata)
        with suppress(OSError):  # workers that finish together race to delete the same files
            for old in [folder for folder in _steps(self.folder) if _files(folder)][self.keep :]:
                old.delete()

    def _write_best(self, folder: Location, build: Callable[[], Prior]) -> None:
        best = build()
        save_compact(best.weights, folder / WEIGHTS_FILE)
        best.mask.save(folder / MASK_FILE)  # last, since readers look for it
        for old in _bests(self.folder):
            if old != folder:
                old.delete()

    def _read(self, files: list[Location], state: SavedState) -> dict[str, Any]:
        stored: dict[str, list[tuple[Piece, CompactFile]]] = defaultdict(list)
        for file in files:
            content = CompactFile(file.fetch())
            header = json.loads(content.metadata["header"])
            begun = _upgraded(header["settings"])
            # Early versions stored only fingerprints of the text and of the prior, and not their options.
            begun = {name: value for name, value in self.identity.items() if name in _OF_INPUTS} | begun
            if rescheduled(begun, self.identity):  # the further steps may bring further text
                begun["data"] = self.identity["data"]
            require_same(begun, self.identity, self.folder)
            require_steps_left(begun, self.identity, header["progress"]["step"], self.folder)
            for fields in header["pieces"]:
                piece = Piece(**fields | {"shard": Shard(**fields["shard"])})
                stored[piece.shard.name].append((piece, content))
        # One weight at a time, so that no worker ever holds all of the state.
        for mine, tensors in ((piece, state[layout]) for layout in state for piece in layout.pieces):
            for name, tensor in tensors.items():
                parts = ((piece, file.rows(name, piece.span)) for piece, file in stored[mine.shard.name])
                tensor[mine.span] = mine.of(assemble(parts))
        progress: dict[str, Any] = header["progress"]
        return progress


def stored_identity(folder: Location) -> Identity:
    """The identity of the run whose checkpoints are in `folder`; empty if there are none."""
    return newest_checkpoint(folder)[1]


def newest_checkpoint(folder: Location) -> tuple[int, Identity]:
    """Its steps and its identity. A blockwise run has a folder for each block, and its first is furthest."""
    blocks = sorted((x for x in folder.children() if x.name.startswith("block-")), key=str)
    for file in (files[0] for step in _steps(blocks[0] if blocks else folder) if (files := _files(step))):
        # Only the header is read, since a cluster's head has no room for the state. `restore` names damage.
        with suppress(ValueError, KeyError, TypeError), file.open() as stream:
            size = min(int.from_bytes(stream.read(8), "little"), LONGEST_HEADER)
            metadata = json.loads(stream.read(size))["__metadata__"]
            header = json.loads(metadata["header"])
            return header["progress"]["step"], _upgraded(header["settings"])
    return 0, {}


def _upgraded(settings: dict[str, Any]) -> dict[str, Any]:
    """In version 1, the state decided the momentum."""
    return {"momentum": FULL_MOMENTUM * (settings["state"] == "full")} | settings


def save_compact(weights: Mapping[str, Tensor], target: Location) -> None:
    if weights:
        save_tensors(compacted(dict(weights)), target, METADATA)


def save_tensors(
    tensors: dict[str, Tensor], target: Location, metadata: dict[str, str] | None = None
) -> None:
    try:
        with target.writing_file() as path:
            save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise UserError(
            f"Cannot write {target} ({error}). Free some space, and run the command again."
        ) from error


def _bests(folder: Location) -> list[Location]:
    return [child for child in folder.children() if re.fullmatch(r"best-\d+", child.name)]


def _steps(folder: Location) -> list[Location]:
    found = [(int(m[1]), child) for child in folder.children() if (m := _STEP.fullmatch(child.name))]
    return [child for _, child in sorted(found, key=lambda pair: -pair[0])]


def _files(step: Location) -> list[Location]:
    """All workers' files, or none while any is missing."""
    found = [(child, int(m[1])) for child in step.children() if (m := _FILE.fullmatch(child.name))]
    return [child for child, _ in found] if all(count == len(found) for _, count in found) else []


def _fault(file: Location) -> str | None:
    try:
        with safe_open(file.fetch(), "pt") as content:
            metadata = content.metadata() or {}
            if metadata.get("version", "").isdigit():
                check_version(f"The checkpoint {file}", metadata["version"], VERSION)
            tensors = {name: content.get_tensor(name) for name in content.keys()}  # noqa: SIM118
            checksum = _checksum(metadata.get("header", ""), tensors)
            if "version" in metadata and checksum == metadata.get("crc32"):
                return None
    except SafetensorError:
        pass
    return f"The checkpoint {file} is damaged"


def _checksum(header: str, tensors: dict[str, Tensor]) -> str:
    checksum = zlib.crc32(header.encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"
