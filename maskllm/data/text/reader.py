"""The one way in which every command reads text."""

import math
from collections.abc import Iterator
from contextlib import closing
from itertools import chain

from maskllm.config.data import DataOptions, TextOptions
from maskllm.data.text.documents import Document, Problem, Problems
from maskllm.data.text.fields import Fields
from maskllm.data.text.sources import Source, find_sources
from maskllm.errors import UserError
from maskllm.io.terminal import printable

_LONGEST_TOKEN = 32  # characters, on average over a text


def read_documents(
    options: TextOptions, keep_empty: bool = False, longest: int | None = None, chats: bool = True
) -> Iterator[Document]:
    """Whole documents in file order. A text file is one. Blank records are left out unless `keep_empty`.

    A text file ends once it has `longest` characters, or more than --max-tokens can use. Without `chats`, a
    record that has both a chat and a text gives its text.
    """
    usable = _LONGEST_TOKEN * (options.max_tokens + 100) if options.max_tokens else math.inf
    return _read(options, Fields(options), keep_empty, min(longest or math.inf, usable), chats)


def read_prompts(options: TextOptions) -> Iterator[Document]:
    """Like `read_documents`, but a record needs no answer, and each line of a text file is a prompt."""
    return _read(options, Fields(options, prompts=True), keep_empty=False, longest=math.inf, chats=True)


def _read(
    options: TextOptions, fields: Fields, keep_empty: bool, longest: float, chats: bool
) -> Iterator[Document]:
    problems, found = Problems(options.skip_bad), False
    sources = find_sources(options.data)
    for source in sources:
        if source.kind != "text":
            raise UserError(f"{source.name} holds tokens, and text is needed here. Give the text itself.")
    for part in (part for source in sources for part in source.parts):
        held, size = [], 0
        for item in part.read(fields, options.encoding, verbatim=True):
            if isinstance(item, Problem):
                problems.meet(item)
                continue
            item = item if chats else item.without_chat()
            for notice in item.notices(part.name):
                problems.meet(notice)
            held.append(item.text)
            size += len(item.text)
            if item.ends or size >= longest:
                document, held, size = item._replace(text="".join(held), starts=True, ends=True), [], 0
                found = found or not is_blank(document)
                if keep_empty or not is_blank(document):
                    yield document._replace(file=part.name) if fields.prompts else document
                if not item.ends:
                    break
    problems.report()
    if not found:
        raise no_text(sources[0])


def is_blank(document: Document) -> bool:
    whole = document.starts and document.ends and not document.is_example
    return whole and (not document.text or document.text.isspace())


def no_text(source: Source) -> UserError:
    return UserError(
        f"{source.name} holds no text. Check that it is the right file, and that it is not empty."
    )


def first_document(source: Source, options: TextOptions) -> Document:
    """It shows that the source can be read, and whether it holds running text or examples."""
    problems, first_problem = Problems(skip_bad=False), None
    for part in source.parts:
        with closing(part.read(Fields(options), options.encoding)) as items:
            for item in items:
                if isinstance(item, Document):
                    if not is_blank(item):
                        return item
                elif item.kind == "broken" and options.skip_bad:
                    first_problem = first_problem or item.message
                elif item.kind != "notice":
                    problems.meet(item)
    if first_problem:
        raise UserError(
            printable(f"No record of {source.name} can be read. The first fault is in {first_problem}")
        )
    raise no_text(source)


def check_sources(options: DataOptions) -> bool:
    """Refuse data that is missing, empty or unreadable at its start. True if any of it is text."""
    groups = [options.data, *filter(None, [options.validation_data, options.test_data])]
    sources = [find_sources(words) for words in groups]
    learned = {part.name for source in sources[0] for part in source.parts}
    for source in (source for group in sources[1:] for source in group):
        # A folder or a hub data set gives its train split, whichever option names it.
        if shared := learned.intersection(part.name for part in source.parts) - set(chain(*groups[1:])):
            raise UserError(
                printable(f"{source.name} is held out, but gives {min(shared)}, which --data reads too.")
                + " Name its validation or test files, or its split."
            )
    texts = [source for group in sources for source in group if source.kind == "text"]
    for source in texts:
        first_document(source, options)
    return bool(texts)
