"""The tokenising stage: from the data that a config names to token stores in one folder."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

from maskllm.config.data import DataOptions
from maskllm.data import manifest
from maskllm.data.text.sources import Source, find_sources, token_limits
from maskllm.data.tokens.from_sources import open_corpus
from maskllm.data.tokens.writer import Chunks, StoreWriter, in_place
from maskllm.errors import UserError
from maskllm.io.storage import Location

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)
Options = TypeVar("Options", bound=DataOptions)

SMALL = 5_000_000  # tokens; two cores tokenise as many in the time that Ray Data needs to start


@dataclass(frozen=True)
class Prepared:
    """What to pass on as --data, --validation-data and --test-data, and the size of the first."""

    data: tuple[str, ...]
    validation_data: tuple[str, ...]
    test_data: tuple[str, ...]
    documents: int
    tokens: int
    skipped: int

    def apply(self, options: Options) -> Options:
        return replace(
            options, data=self.data, validation_data=self.validation_data, test_data=self.test_data
        )


class Preparation:
    """The stores that a config needs under `out`. Making one does all the quick checks, and writes nothing.

    One source becomes `out` itself. Several become numbered folders, and a file that blends them.
    """

    def __init__(self, config: DataOptions, out: str, tokenizer: PreTrainedTokenizerBase) -> None:
        self._out = Location(out)
        self._groups = [
            find_sources(words) if words else []
            for words in (config.data, config.validation_data, config.test_data)
        ]
        limits = token_limits(self._groups[0], config.max_tokens)
        self._sources = [source for group in self._groups for source in group]
        self._is_blend = len(self._sources) > 1 and any(source.kind == "text" for source in self._sources)
        if self._is_blend:
            self._out.require_output(manifest.BLEND)
        self._writers: dict[int, StoreWriter] = {}
        self._sizes: dict[int, tuple[int, int]] = {}  # documents and tokens
        for index, source in enumerate(self._sources):
            if source.kind == "text":
                limit = limits[index] if index < len(limits) else None
                self._writers[index] = StoreWriter(source, config, tokenizer, self._folder(index), limit)
            else:
                corpus = open_corpus(source, config, tokenizer, None)
                self._sizes[index] = len(corpus.ends), len(corpus.tokens)

    @property
    def finished(self) -> bool:
        return all(writer.finished for writer in self._writers.values())

    @property
    def is_small(self) -> bool:
        """Whether so little is left that tokenising in this process beats starting Ray Data."""
        return sum(writer.expected_tokens() for writer in self._writers.values()) <= SMALL

    def run(self, tokenise: Callable[[StoreWriter], Chunks] = in_place) -> Prepared:
        """Data that is tokens already stays where it is."""
        numbered = enumerate(self._sources)
        members = [[self._member(*pair) for pair in islice(numbered, len(group))] for group in self._groups]
        is_new = self._is_blend and not (self._out / manifest.BLEND).exists()
        if is_new:  # it shows that the folder is ours. An earlier blend stays until this one is finished
            manifest.write_blend(self._out, members[0])
        try:
            for index, writer in self._writers.items():
                self._fill(index, writer, tokenise)
        except UserError:
            if is_new and not any(child.is_folder() for child in self._out.children()):
                (self._out / manifest.BLEND).delete()
            raise
        if self._is_blend:
            manifest.write_blend(self._out, members[0])
        data, validation, test = (
            tuple(str(word) for member in group for word in member if word is not None) for group in members
        )
        documents, tokens = (sum(self._sizes[n][side] for n in range(len(members[0]))) for side in (0, 1))
        skipped = sum(writer.manifest.origin.skipped for writer in self._writers.values())
        return Prepared(data, validation, test, documents, tokens, skipped)

    def _fill(self, index: int, writer: StoreWriter, tokenise: Callable[[StoreWriter], Chunks]) -> None:
        stored = writer.manifest
        if writer.finished:
            log.info("Reusing the tokens in %s.", self._folder(index))
        else:
            if stored.shards:
                log.info("Resuming after the %s tokens in %s.", f"{stored.tokens:,}", self._folder(index))
            writer.write(tokenise(writer))
        self._sizes[index] = stored.documents, stored.tokens

    def _folder(self, index: int) -> Location:
        return self._out / str(index) if self._is_blend else self._out

    def _member(self, index: int, source: Source) -> tuple[float | None, str]:
        return source.weight, str(self._folder(index) if source.kind == "text" else Location(source.name))
