"""Embedding chunks in numbered blocks. Any worker makes the same block, and a stored one is kept."""

import io
import math
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from maskllm.config.common import ModelOptions
from maskllm.data.tokens.corpus import Ids
from maskllm.errors import UserError
from maskllm.io.files import is_partial
from maskllm.io.progress import progress_bar
from maskllm.io.storage import Location
from maskllm.retrieval.chunks import ChunkSource
from maskllm.retrieval.embedder import Embedder, Vectors

BLOCK = 1024  # chunks

Blocks: TypeAlias = Generator[Vectors, None, None]


def spread(places: Ids, count: int, total: int) -> Ids:
    """Where these of `count` evenly spread items are, among `total`."""
    return places * total // count


def _in_place(embedding: "Embedding", blocks: Sequence[int]) -> Blocks:
    yield from map(embedding.worker(), blocks)


@dataclass(frozen=True)
class Embedding:
    source: ChunkSource
    count: int  # of its chunks are embedded, evenly spread
    embedder: ModelOptions
    folder: Location

    def missing(self) -> list[int]:
        stored = set(self.folder.children())
        return [block for block in range(math.ceil(self.count / BLOCK)) if self._file(block) not in stored]

    def worker(self, device: str | None = None) -> Callable[[int], Vectors]:
        """A function from a block's number to its vectors."""
        chunks = self.source.open()
        embed = Embedder(replace(self.embedder, device=device or self.embedder.device))

        def vectors(block: int) -> Vectors:
            places = np.arange(block * BLOCK, min((block + 1) * BLOCK, self.count))
            return embed(chunks.texts(map(chunks.tokens, spread(places, self.count, len(chunks)).tolist())))

        return vectors

    def run(self, compute: Callable[["Embedding", Sequence[int]], Blocks] = _in_place) -> None:
        """`compute` gives the blocks with these numbers, in order."""
        if not (blocks := self.missing()):
            return
        done = max(0, self.count - len(blocks) * BLOCK)
        bar: Any = progress_bar(
            total=self.count, initial=done, desc="Embedding", unit=" chunks", unit_scale=True
        )
        with bar, closing(compute(self, blocks)) as made:
            for block, vectors in zip(blocks, made, strict=True):
                with self._file(block).writing_file() as path, path.open("wb") as file:
                    np.save(file, vectors)
                bar.update(len(vectors))

    def blocks(self, purpose: str) -> Iterator[Vectors]:
        for block in progress_bar(range(math.ceil(self.count / BLOCK)), desc=purpose, unit="block"):
            try:
                yield np.load(io.BytesIO(self._file(block).read_bytes()))
            except (ValueError, EOFError) as error:
                raise UserError(
                    f"{self._file(block)} is damaged. Delete it, and run the same command again."
                ) from error

    def _file(self, block: int) -> Location:
        return self.folder / f"{block:07}.npy"


def delete_blocks(folder: Location) -> None:
    """Whatever else the folder holds is the user's."""
    for file in folder.children():
        if re.fullmatch(r"\d{7}\.npy", file.name) or is_partial(file.name):
            file.delete()
    if not folder.children():
        folder.delete()
