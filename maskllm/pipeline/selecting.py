"""All of `maskllm select`, which a run with --like does too."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from maskllm.config import Config
from maskllm.config.common import ModelOptions
from maskllm.config.data import DataOptions
from maskllm.config.retrieval import IndexOptions, SearchOptions
from maskllm.data import check_sources, sources_fingerprint
from maskllm.data.prepare import Preparation
from maskllm.data.samples.splits import open_sources, split_sources
from maskllm.data.text.own_folders import SELECTED_TEXT, SELECTION, SELECTION_VERSION, is_as_selected
from maskllm.data.tokens.corpus import Ids
from maskllm.errors import UserError
from maskllm.io.digest import digest
from maskllm.io.record import write
from maskllm.io.storage import Location
from maskllm.model.loading import load_tokenizer
from maskllm.pipeline.executor import Executor
from maskllm.pipeline.indexing import checked_settings
from maskllm.retrieval import choice, search
from maskllm.retrieval.chunks import Chunks, ChunkSource
from maskllm.retrieval.embedder import behaviour
from maskllm.retrieval.embedding import Embedding, spread
from maskllm.retrieval.index import IndexFolder, IndexRecord

TEXT, TABLE = SELECTED_TEXT, "neighbours.npy"


class Selected(NamedTuple):
    queries: int
    documents: int
    tokens: int


def select_text(config: Config, executor: Executor, held_out: Config | None = None) -> Selected:
    """Text that is a copy of the validation or test split of the run `held_out` is not chosen."""
    search.require_libraries()
    folder, out = IndexFolder(Location(config.index)), Location(config.out)
    if not is_as_selected(out):
        raise UserError(
            f"{out / TEXT} was changed after it was selected, and would be lost. Move or delete it, or "
            "choose another --out."
        )
    record = folder.finished()
    corpus = folder.source(record, config)
    tokenizer, sample = corpus.open().tokenizer, _sample_of(config)
    check_sources(sample)
    # Under this name, no other sample's blocks are taken for this one's.
    made_from = digest(
        SELECTION_VERSION, record.sha256, sources_fingerprint(sample), replace(sample, data=())
    )
    work = out / ".work" / made_from
    preparation = Preparation(sample, str(work / "tokens"), tokenizer)
    executor.compute(partial(folder.verified, record))
    embedder = config.section(ModelOptions, model=record.embedder)
    folder.require_embedder(record, executor.compute(partial(behaviour, embedder)))
    if not (out / SELECTION).exists():  # it shows that the folder is ours
        write(out / SELECTION, SELECTION_VERSION, {})
    stretches = open_sources(executor.tokenise(preparation).apply(sample), tokenizer)
    queries = ChunkSource.of(stretches, corpus.size, corpus.model)
    executor.embed(embedding := Embedding(queries, len(queries.open()), embedder, work / "embeddings"))
    selected = executor.compute(partial(_choose, config, record, embedding, held_out))
    (out / ".work").delete()
    return selected


def settings_fingerprint(config: Config) -> str:
    """All that decides a run's selection, besides --data. What cannot work is refused."""
    if not config.like:
        return ""
    if not config.data or config.share == 1:
        raise UserError("--like selects text from --data. Give that too, and a --generated-share below 1.")
    check_sources(sample := _sample_of(config))
    options = vars(config.section(IndexOptions, embedder="")) | vars(config.section(SearchOptions, like=()))
    return digest(sources_fingerprint(sample), checked_settings(config), options)


def _sample_of(config: Config) -> DataOptions:
    """It is read as --data is. In a run, the fields that are named may be --data's alone."""
    sample = DataOptions(data=config.like, encoding=config.encoding, skip_bad=config.skip_bad)
    named = replace(sample, text_field=config.text_field, prompt_field=config.prompt_field)
    if config.data:
        try:
            check_sources(named)
        except UserError:
            check_sources(sample)
            return sample
    return named


def _choose(config: Config, record: IndexRecord, queries: Embedding, held_out: Config | None) -> Selected:
    folder, out = IndexFolder(Location(config.index)), Location(config.out)
    corpus, sample = folder.source(record, config).open(), queries.source.open()
    index, rows, done = search.open_index(folder.vectors.fetch(), config), [], 0
    for vectors in queries.blocks("Searching"):
        _, places = index.search(vectors, config.candidates)
        found = np.where(places < 0, choice.NONE, spread(places, record.indexed, record.chunks))
        own = range(done, done := done + len(vectors))
        rows.append(choice.saved_neighbours(found, own, sample, corpus, config.neighbours))
    table = np.concatenate(rows)
    chosen = choice.chosen_chunks(table, corpus, config.max_tokens, _copies_of(held_out))
    if not len(chosen):
        raise UserError(
            f"No text was selected from {folder.root}: all that is near is the sample's own document, or "
            "over --max-tokens. Index more text, or raise --candidates or --max-tokens."
        )
    sizes = []
    # An earlier selection stays until both files of this one are written.
    with (out / TEXT).writing_file() as text, (out / TABLE).writing_file() as neighbours:
        with neighbours.open("wb") as file:
            np.save(file, table)
        with text.open("w", encoding="utf-8") as lines:
            for passage, tokens in choice.passages(chosen, corpus):
                lines.write(json.dumps(passage, ensure_ascii=False) + "\n")
                sizes.append(tokens)
        facts = {"index": str(folder.root), "like": config.like, "sha256": Location(text).checksum()}
    selected = Selected(len(table), len(sizes), sum(sizes))
    write(out / SELECTION, SELECTION_VERSION, facts | selected._asdict())
    return selected


def _copies_of(run: Config | None) -> Callable[[Ids], bool]:
    if run is None:
        return lambda tokens: False
    assert run.seq_len
    _, validation, test = split_sources(run, tokenizer := load_tokenizer(run), run.seq_len)
    spans = [(own.corpus, span) for own in validation + test for span in own.spans()]
    return choice.HeldOut(Chunks(spans, run.chunk_tokens, tokenizer))
