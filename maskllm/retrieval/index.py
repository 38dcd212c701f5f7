"""An index's folder: the FAISS file, and a record of the corpus and the embedder that it was made from."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from maskllm.config.common import ModelOptions
from maskllm.errors import UserError
from maskllm.io.record import reading, write
from maskllm.io.storage import Location
from maskllm.model.fingerprint import files_fingerprint
from maskllm.retrieval.chunks import ChunkSource, StorePart
from maskllm.retrieval.embedder import Behaviour

VERSION = 2
RECORD, VECTORS = "index.json", "index.faiss"
_FIX = "Delete the index, and index the text again."
_ROUNDING = 0.03  # how far 16-bit arithmetic may move a vector of length 1


@dataclass(kw_only=True)
class IndexRecord:
    made_from: dict[str, Any]  # all that decides the vectors, by the flag that sets it
    model: str
    embedder: str
    stores: list[list[Any]] = field(default_factory=list)  # `StorePart`s; inside the folder, by relative path
    chunks: int = 0
    indexed: int = 0  # of them, evenly spread
    index_type: str = ""
    train_chunks: int = 0
    sha256: str = ""  # of the FAISS file, once it is whole
    probe: list[float] = field(default_factory=list)  # the embedder's vector of one text; from version 2


class IndexFolder:
    def __init__(self, root: Location) -> None:
        self.root, self.vectors = root, root / VECTORS
        self.tokens, self.embeddings = root / "tokens", root / "embeddings"

    def load(self) -> IndexRecord | None:
        file = self.root / RECORD
        if not file.exists():
            return None
        with reading(file, VERSION, _FIX) as (fields, _):
            self.source(record := IndexRecord(**fields), ModelOptions())
        return record

    def save(self, record: IndexRecord) -> None:
        write(self.root / RECORD, VERSION, asdict(record))

    def finished(self) -> IndexRecord:
        """The record of an index that can be searched with the embedder that it names."""
        if not (record := self.load()):
            raise UserError(f"{self.root} is no index: it has no {RECORD}. Make one with `maskllm index`.")
        if not record.sha256:
            raise UserError(f"The index {self.root} is not finished. Run its `maskllm index` command again.")
        if files_fingerprint(record.embedder) != record.made_from["--embedder"]:
            raise self._changed(record)
        return record

    def require_embedder(self, record: IndexRecord, now: Behaviour) -> None:
        """Refuse to search or add to vectors that the embedder would not give today."""
        if not record.probe and not now.as_version_1:
            raise UserError(
                f"{self.root} is from an earlier release, which did not pool the tokens of {record.embedder} "
                "as that embedder declares, so its vectors are wrong. Index the text again in a new folder."
            )
        then = record.probe or now.probe
        if len(then) != len(now.probe) or math.dist(then, now.probe) > _ROUNDING:
            raise self._changed(record)

    def verified(self, record: IndexRecord) -> Path:
        """The FAISS file. FAISS trusts what it reads, so it is given nothing that was changed."""
        if not self.vectors.exists():
            raise self._damaged(f"{VECTORS} is missing")
        if Location(path := self.vectors.fetch()).checksum() != record.sha256:
            raise self._damaged(f"the checksum of {VECTORS} is wrong")
        return path

    def source(self, record: IndexRecord, options: ModelOptions) -> ChunkSource:
        parts = (
            StorePart(f"{self.root}{path[1:]}" if path[:2] == "./" else path, int(tokens), fingerprint)
            for path, tokens, fingerprint in record.stores
        )
        model = options.section(ModelOptions, model=record.model)
        return ChunkSource(tuple(parts), int(record.made_from["--chunk-tokens"]), model)

    def stores(self, source: ChunkSource) -> list[list[Any]]:
        inside = f"{self.root}/"
        return [
            [f"./{path.removeprefix(inside)}" if path.startswith(inside) else path, *rest]
            for path, *rest in source.parts
        ]

    def _changed(self, record: IndexRecord) -> UserError:
        return UserError(
            f"The embedder {record.embedder} has changed since {self.root} was made. Index it again."
        )

    def _damaged(self, cause: str) -> UserError:
        return UserError(f"The index {self.root} is damaged ({cause}). {_FIX}")
