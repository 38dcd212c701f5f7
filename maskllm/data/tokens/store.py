"""Reading a token store. Its shards are mapped into memory, and each is verified when it is first used."""

from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskllm.data import manifest
from maskllm.data.tokens.corpus import Chain, Corpus
from maskllm.io.digest import digest
from maskllm.io.storage import Location

_MAPPED = 256  # shards; each map holds a file descriptor


class Store:
    def __init__(self, name: str, folder: Path | None = None, keep_alive: object = None) -> None:
        """`keep_alive` is the temporary folder of a store that lives only as long as its readers."""
        self._name, self._keep_alive = name, keep_alive
        self._folder = folder or Location(name).fetch()
        self.manifest = manifest.load(Location(self._folder / manifest.STORE))
        self._verified: set[int] = set()
        self._arrays = lru_cache(_MAPPED)(self._map)
        if fault := self.manifest.shard_fault(Location(self._folder)):
            raise manifest.damaged(name, fault)
        if not self.manifest.documents:
            raise manifest.damaged(name, "it lists no documents")

    def corpus(self) -> Corpus:
        shards, tokenizer = self.manifest.shards, self.manifest.tokenizer
        self._arrays(0)  # most stores have one shard, and so are verified before any long work
        return Corpus(
            self._name,
            digest([shard.sha256 for shard in shards], tokenizer.fingerprint),
            Chain([0, *accumulate(shard.tokens for shard in shards)], lambda index: self._arrays(index)[1]),
            Chain(
                [0, *accumulate(shard.documents for shard in shards)], lambda index: self._arrays(index)[0]
            ),
            self.manifest.examples,
            tokenizer.bos_id,
            tokenizer.joiner,
            tokenizer.bos,
            origin=self.manifest.origin.data,
            has_first_rules=self.manifest.origin.rules == 1,
        )

    def verify(self, index: int) -> None:
        if index not in self._verified:
            if Location(path := self._path(index)).checksum() != self.manifest.shards[index].sha256:
                raise manifest.damaged(self._name, f"the checksum of {path.name} is wrong")
            self._verified.add(index)

    def _path(self, index: int) -> Path:
        return self._folder / manifest.shard_name(index)

    def _map(self, index: int) -> tuple[NDArray[Any], NDArray[Any]]:
        self.verify(index)
        content = np.asarray(np.memmap(self._path(index), np.uint8, "r"))
        cut = 8 * self.manifest.shards[index].documents
        return content[:cut].view("<i8"), content[cut:].view(self.manifest.token_type)
