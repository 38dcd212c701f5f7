"""The two steps that any number of workers can share: reading chunks of text, and tokenising them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

from maskllm.config.data import TextOptions
from maskllm.data.text.documents import Broken, Document, Problem
from maskllm.data.text.fields import Fields
from maskllm.data.text.plain_text import PIECE, pieces
from maskllm.data.text.reader import is_blank
from maskllm.data.text.sources import Part
from maskllm.data.tokens.encoder import Encoder

CHUNK = 1 << 20  # characters


@dataclass
class Chunk:
    """A stretch of one part. Its limits depend on the text alone, and so do the bytes of the store."""

    part: int
    name: str
    examples: bool
    items: int = 0  # read from the part when this chunk ends
    position: int = 0  # the same in the units of the part's size
    documents: list[Document] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)  # met after the documents
    notices: list[Problem] = field(default_factory=list)  # about the documents
    tokens: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    ends: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))


def _items(part: Part, options: TextOptions, examples: bool, chats: bool) -> Iterator[Document | Problem]:
    for found in part.read(Fields(options), options.encoding):
        if isinstance(found, Problem):
            yield found
            continue
        # One source has one form, even if only some of its pairs have a system prompt.
        item = found.as_chat() if chats else found.without_chat()
        if is_blank(item):
            continue
        if item.is_example != examples:
            yield Problem(
                f"{part.name}, line {item.line}: running text and prompt/target or chat records are mixed. "
                "Give them as two sources with weights, as in `run --data 1 text 1 chats`.",
                "fatal",
            )
        elif examples or len(item.text) <= PIECE:
            yield item
        else:
            done = 0
            for piece in pieces(item.text):
                ends = item.ends and done + len(piece) == len(item.text)
                yield item._replace(text=piece, starts=item.starts and not done, ends=ends)
                done += len(piece)


@dataclass(frozen=True)
class Reading:
    """The parts of a source from the one numbered `first`, of which `skip` items are stored already."""

    parts: tuple[Part, ...]
    options: TextOptions
    examples: bool
    chats: bool  # whether a chat template is used
    first: int
    skip: int

    def chunks(self) -> Iterator[Chunk]:
        for index in range(self.first, len(self.parts)):
            part, skip = self.parts[index], self.skip if index == self.first else 0
            chunk, size = Chunk(index, part.name, self.examples, skip), 0
            for item in islice(_items(part, self.options, self.examples, self.chats), skip, None):
                chunk.items += 1
                if isinstance(item, Problem):
                    chunk.problems.append(item)
                else:
                    chunk.documents.append(item)
                    size += len(item.text) + len(item.prompt or "") + 32  # very short documents count too
                if size >= CHUNK or chunk.problems:
                    chunk.position = part.position
                    yield chunk
                    chunk, size = Chunk(index, part.name, self.examples, chunk.items), 0
            chunk.position = part.size
            yield chunk


def encode_chunk(chunk: Chunk, encoder: Encoder) -> Chunk:
    """Put tokens in the place of the documents."""
    documents, chunk.documents = chunk.documents, []
    if chunk.examples:
        encoded, problems = [], []
        for index, document in enumerate(documents):
            try:
                ids, notes = encoder.example(document)
                encoded.append(ids.tolist())
                documents[index] = document._replace(notes=(*document.notes, *notes))
            except Broken as error:
                problems.append(Problem(f"{chunk.name}, line {document.line}: {error}."))
        chunk.problems[:0] = problems
    else:
        encoded = encoder.texts(documents)
    notices = (notice for document in documents for notice in document.notices(chunk.name))
    chunk.notices = list({notice.topic: notice for notice in reversed(list(notices))}.values())
    ends = np.cumsum([len(ids) for ids in encoded], dtype=np.int64)
    chunk.tokens = np.fromiter(chain.from_iterable(encoded), np.int32, int(ends[-1]) if encoded else 0)
    chunk.ends = ends if chunk.examples else ends[np.array([document.ends for document in documents], bool)]
    return chunk
