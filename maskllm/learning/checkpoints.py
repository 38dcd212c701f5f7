"""Checkpoints that any layout of workers can resume.

A checkpoint is a folder `step-N` with one safetensors file for each worker, and counts once all are there.
A file holds the worker's state, and says which groups of which weights its rows are.
"""

import json
import logging
import re
import zlib
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from maskllm.config.learn import LearnOptions
from maskllm.errors import UserError
from maskllm.files import check_version
from maskllm.learning.layout import Layout, Piece, Shard, assemble
from maskllm.learning.ranks import Group
from maskllm.learning.recipes import FORMER_DEFAULTS, FULL_MOMENTUM
from maskllm.storage import Location

log = logging.getLogger(__name__)

VERSION = 2
LONGEST_HEADER = 100_000_000  # bytes; safetensors allows no more
_STEP = re.compile(r"step-(\d+)")
_FILE = re.compile(r"rank-\d+-of-(\d+)\.safetensors")

L = TypeVar("L", bound=LearnOptions)


class Checkpoints:
    """Every worker makes the same calls. `settings` are what a run that resumes must not have changed."""

    def __init__(
        self, folder: Location, settings: dict[str, Any], layout: Layout, workers: Group, keep: int
    ) -> None:
        self.folder, self.layout, self.workers, self.keep = folder, layout, workers, keep
        self.settings = json.loads(json.dumps(settings))
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[None] | None = None

    def save(self, step: int, tensors: dict[str, Tensor], progress: dict[str, Any]) -> None:
        """Copy the state, and write it while training goes on."""
        self.wait()
        copies = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        pieces = [asdict(piece) for piece in self.layout.pieces]
        header = json.dumps({"settings": self.settings, "progress": progress, "pieces": pieces})
        self._writing = self._writer.submit(self._write, step, copies, header)

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def restore(self, tensors: dict[str, Tensor]) -> dict[str, Any] | None:
        """Fill `tensors` from the newest good checkpoint and return its progress; None if there is none."""
        steps = self.workers.exchange([(step, _files(step)) for step in _steps(self.folder)])[0]
        progress, passed, damaged = None, [], []
        for step, files in steps:
            mine = files[self.workers.rank :: self.workers.size]
            faults = self.workers.exchange([fault for file in mine if (fault := _fault(file))])
            if files and not any(faults):
                progress = self._read(files, tensors)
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
        metadata = {"version": str(VERSION), "header": header, "crc32": _checksum(header, tensors)}
        target = self.folder / f"step-{step:08}" / name
        try:
            with target.writing_file() as path:
                save_file(tensors, path, metadata)
        except SafetensorError as error:
            raise UserError(
                f"Cannot write {target} ({error}). Free some space, and run the command again."
            ) from error
        with suppress(OSError):  # workers that finish together race to delete the same files
            for old in [folder for folder in _steps(self.folder) if _files(folder)][self.keep :]:
                old.delete()

    def _read(self, files: list[Location], tensors: dict[str, Tensor]) -> dict[str, Any]:
        with ExitStack() as stack:
            stored: dict[str, list[tuple[Piece, Any]]] = defaultdict(list)
            for file in files:
                content = stack.enter_context(safe_open(file.fetch(), "pt"))
                header = json.loads(content.metadata()["header"])
                self._require_same(_upgraded(header["settings"]))
                for fields in header["pieces"]:
                    piece = Piece(**fields | {"shard": Shard(**fields["shard"])})
                    stored[piece.shard.name].append((piece, content))
            # One weight at a time, so that no worker ever holds all of the state.
            for mine in self.layout.pieces:
                for name, tensor in tensors.items():
                    parts = (
                        (piece, file.get_slice(name)[piece.span]) for piece, file in stored[mine.shard.name]
                    )
                    tensor[mine.span] = mine.of(assemble(parts))
        progress: dict[str, Any] = header["progress"]
        return progress

    def _require_same(self, saved: dict[str, Any]) -> None:
        changes = [
            f"{name} was {value}, and is now {self.settings.get(name)}"
            for name, value in saved.items()
            if value != self.settings.get(name)
        ]
        if changes:
            raise UserError(
                f"The checkpoints in {self.folder} are of another run: {'; '.join(changes)}. "
                "Undo the change to resume, or choose a new --out."
            )


def as_begun(options: L, folder: Location) -> L:
    """With the checkpoints' own recipe for `auto`, if that was the default of an earlier release."""
    if options.recipe != "auto":
        return options
    for file in (files[0] for step in _steps(folder) if (files := _files(step))):
        # Only the header is read, since a cluster's head has no room for the state. `restore` names damage.
        with suppress(ValueError, KeyError, TypeError), file.open() as stream:
            size = min(int.from_bytes(stream.read(8), "little"), LONGEST_HEADER)
            metadata = json.loads(stream.read(size))["__metadata__"]
            recipe = json.loads(metadata["header"])["settings"]["recipe"]
            return replace(options, recipe=recipe) if recipe in FORMER_DEFAULTS else options
    return options


def _upgraded(settings: dict[str, Any]) -> dict[str, Any]:
    """With the settings that version 1 had no names for."""
    return {"momentum": FULL_MOMENTUM * (settings["state"] == "full"), "saliency": 0} | settings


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
            if "version" in metadata and _checksum(metadata.get("header", ""), tensors) == metadata.get(
                "crc32"
            ):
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
