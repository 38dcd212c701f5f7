"""The one way in which every command reads text."""

from collections.abc import Iterator
from contextlib import closing

from maskllm.config.data import DataOptions, TextOptions
from maskllm.data.documents import Document, Problem, Problems
from maskllm.data.sources import Source, find_sources
from maskllm.errors import UserError


def read_documents(options: TextOptions, keep_empty: bool = False) -> Iterator[Document]:
    """Whole documents in file order. A text file is one. Blank records are left out unless `keep_empty`."""
    problems, found = Problems(options.skip_bad), False
    sources = find_sources(options.data)
    for source in sources:
        if source.kind != "text":
            raise UserError(f"{source.name} holds tokens, and text is needed here. Give the text itself.")
    for part in (part for source in sources for part in source.parts):
        held: list[str] = []
        for item in part.read(options, verbatim=True):
            if isinstance(item, Problem):
                problems.meet(item)
                continue
            held.append(item.text)
            if item.ends:
                document, held = item._replace(text="".join(held), starts=True), []
                found = found or not is_blank(document)
                if keep_empty or not is_blank(document):
                    yield document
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
        with closing(part.read(options)) as items:
            for item in items:
                if isinstance(item, Document):
                    if not is_blank(item):
                        return item
                elif item.kind == "broken" and options.skip_bad:
                    first_problem = first_problem or item.message
                elif item.kind != "notice":
                    problems.meet(item)
    if first_problem:
        raise UserError(f"No record of {source.name} can be read. The first fault is in {first_problem}")
    raise no_text(source)


def check_sources(options: DataOptions) -> bool:
    """Refuse data that is missing, empty or unreadable at its start. True if any of it is text."""
    groups = [options.data, *filter(None, [options.validation_data, options.test_data])]
    texts = [source for words in groups for source in find_sources(words) if source.kind == "text"]
    for source in texts:
        first_document(source, options)
    return bool(texts)
