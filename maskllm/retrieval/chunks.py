"""Token stores cut into chunks that never cross a document. They are numbered through all sources."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from maskllm.config.common import ModelOptions
from maskllm.config.data import TextOptions
from maskllm.data.text.sources import find_sources
from maskllm.data.tokens.corpus import Corpus, Ids, Stretch
from maskllm.data.tokens.from_sources import open_corpus
from maskllm.errors import UserError
from maskllm.model.loading import load_tokenizer


class Chunks:
    """Holds three numbers for each document, and reads tokens only when they are asked for."""

    def __init__(self, spans: Sequence[tuple[Corpus, range]], size: int, tokenizer: Any) -> None:
        self._corpora, self._size, self.tokenizer = [corpus for corpus, _ in spans], size, tokenizer
        edges = []
        for corpus, span in spans:
            inside = corpus.ends[corpus.documents_before(span.start) : corpus.documents_before(span.stop - 1)]
            edges.append(np.r_[span.start, inside.astype(np.int64), span.stop])
        self._first_documents = np.cumsum([0, *(len(own) - 1 for own in edges)])
        self._starts = np.concatenate([own[:-1] for own in edges])
        self.document_lengths = np.concatenate([np.diff(own) for own in edges])
        self._first_chunks = np.r_[0, np.cumsum(-(-self.document_lengths // size))]

    def __len__(self) -> int:
        return int(self._first_chunks[-1])

    def documents(self, chunks: Ids | int) -> Ids:
        return np.asarray(np.searchsorted(self._first_chunks, chunks, side="right") - 1)

    def tokens(self, chunk: int) -> Ids:
        document = int(self.documents(chunk))
        start = (chunk - int(self._first_chunks[document])) * self._size
        return self.document_tokens(document, slice(start, start + self._size))

    def document_tokens(self, document: int, part: slice = slice(None)) -> Ids:
        corpus = self._corpora[np.searchsorted(self._first_documents, document, side="right") - 1]
        start, stop, _ = part.indices(self.document_lengths[document])
        offset = int(self._starts[document])
        marked = corpus.tokens[offset + start : offset + stop].astype(np.int64)
        return np.maximum(marked, ~marked)  # an example's prompt is stored as ~id

    def texts(self, rows: Iterable[Ids]) -> list[str]:
        settings = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        texts = self.tokenizer.batch_decode([row.tolist() for row in rows], **settings)
        return [text.strip("\ufffd") for text in texts]  # a cut may fall inside a character


class StorePart(NamedTuple):
    """A store's first tokens."""

    path: str
    tokens: int
    fingerprint: str


@dataclass(frozen=True)
class ChunkSource:
    """Names some chunks, so that another process, or a later one, can open the same."""

    parts: tuple[StorePart, ...]
    size: int
    model: ModelOptions  # whose tokenizer made the stores

    @classmethod
    def of(cls, stretches: Sequence[Stretch], size: int, model: ModelOptions) -> "ChunkSource":
        parts = (StorePart(own.corpus.name, own.span.stop, own.corpus.fingerprint) for own in stretches)
        return cls(tuple(parts), size, model.section(ModelOptions))

    def open(self) -> Chunks:
        tokenizer, spans = load_tokenizer(self.model), []
        for part in self.parts:
            corpus = open_corpus(find_sources([part.path])[0], TextOptions(), tokenizer, None)
            if corpus.fingerprint != part.fingerprint:
                raise UserError(f"The corpus {part.path} has changed since it was indexed. Index it again.")
            spans.append((corpus, range(part.tokens)))
        return Chunks(spans, self.size, tokenizer)
