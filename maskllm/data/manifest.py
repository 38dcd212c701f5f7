"""The JSON files that describe a token store, an unfinished one, and a blend of stores."""

import hashlib
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from maskllm.errors import UserError
from maskllm.io import record
from maskllm.io.storage import Location, is_url

RECORDS = STORE, UNFINISHED, BLEND = "store.json", "unfinished.json", "blend.json"
VERSION = 1
# Opens `Origin.settings`. Raise it when the same file would give other tokens. The first rules had no number.
RULES = 3
DTYPES = {"uint16": "<u2", "int32": "<i4"}

_MAX_BYTES = 64 << 20
_FIX = "Restore it, or delete the store and prepare it again."


@dataclass(frozen=True)
class StoredShard:
    documents: int  # that end in this shard
    tokens: int
    sha256: str

    def __repr__(self) -> str:
        """Run folders hold a hash of this text, so it must never change."""
        return f"Shard(documents={self.documents}, tokens={self.tokens}, sha256={self.sha256!r})"


@dataclass(frozen=True)
class TokenizerRecord:
    name: str
    fingerprint: str
    bos_id: int | None  # the token that is never scored
    joiner: str
    bos: str

    @property
    def has_template(self) -> bool:
        return "+" in self.fingerprint


@dataclass
class Origin:
    """What a store was made from, and how far into it: the store is reused or resumed only for the same."""

    data: str
    settings: str
    max_tokens: int | None
    parts: int = 0  # files or hub shards that were opened
    parts_digest: str = ""
    items: int = 0  # read from the last of them
    skipped: int = 0

    @property
    def rules(self) -> int:
        return int(self.settings.rpartition(":")[0] or 1)


@dataclass
class Manifest:
    examples: bool
    dtype: str
    tokenizer: TokenizerRecord
    origin: Origin
    shards: list[StoredShard] = field(default_factory=list)

    @property
    def documents(self) -> int:
        return sum(shard.documents for shard in self.shards)

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)

    @property
    def token_type(self) -> np.dtype[Any]:
        return np.dtype(DTYPES[self.dtype])

    def shard_fault(self, folder: Location) -> str | None:
        for index, shard in enumerate(self.shards):
            file, size = (
                folder / shard_name(index),
                8 * shard.documents + self.token_type.itemsize * shard.tokens,
            )
            if not file.exists():
                return f"{file.name} is missing"
            if file.size() != size or not size:
                return f"{file.name} has {file.size():,} bytes, not {size:,}"
        return None

    def save(self, location: Location) -> None:
        _write(location, "maskllm-tokens", asdict(self))


def shard_name(index: int) -> str:
    return f"{index:05}.tokens"


def damaged(what: object, reason: str) -> UserError:
    return UserError(f"{what} is damaged: {reason}. {_FIX}")


def load(location: Location) -> Manifest:
    with _reading(location, "maskllm-tokens") as content:
        loaded = Manifest(
            content["examples"],
            content["dtype"],
            TokenizerRecord(**content["tokenizer"]),
            Origin(**content["origin"]),
            [StoredShard(**shard) for shard in content["shards"]],
        )
        counts = [count for shard in loaded.shards for count in (shard.documents, shard.tokens)]
        if loaded.dtype not in DTYPES or not all(type(count) is int and count >= 0 for count in counts):
            raise ValueError("a type or a count is wrong")
    return loaded


def write_blend(folder: Location, members: list[tuple[float | None, str]]) -> None:
    """Members inside the folder are named relative to it, so that it can be moved."""
    sources = [{"weight": weight, "path": name.removeprefix(f"{folder}/")} for weight, name in members]
    _write(folder / BLEND, "maskllm-blend", {"sources": sources})


def read_blend(folder: Location) -> list[tuple[float | None, str]]:
    with _reading(folder / BLEND, "maskllm-blend") as content:
        members = [(source["weight"], source["path"]) for source in content["sources"]]
        if not members or not all(weight is None or 0 < weight < math.inf for weight, _ in members):
            raise ValueError("a weight is wrong")
        return [(w, path if is_url(path) or path[:1] == "/" else f"{folder}/{path}") for w, path in members]


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _write(location: Location, kind: str, fields: dict[str, Any]) -> None:
    content = {"format": kind, **fields}
    record.write(location, VERSION, content | {"checksum": _checksum(content | {"version": VERSION})})


@contextmanager
def _reading(location: Location, kind: str) -> Iterator[dict[str, Any]]:
    if location.size() > _MAX_BYTES:
        raise damaged(location, f"it is larger than {_MAX_BYTES >> 20} MB")
    with record.reading(location, VERSION, _FIX) as (content, version):
        if content.pop("checksum") != _checksum(content | {"version": version}) or content["format"] != kind:
            raise ValueError("its checksum is wrong, so it was changed after it was written")
        yield content
