"""All of `maskllm index`: tokenise a corpus, embed its chunks, and fill an index. Each step resumes."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from maskllm.config import Config
from maskllm.config.common import ModelOptions
from maskllm.config.data import TextOptions
from maskllm.data import check_sources, sources_fingerprint
from maskllm.data.prepare import Preparation
from maskllm.data.samples.splits import open_sources
from maskllm.data.tokens.corpus import Stretch
from maskllm.errors import UserError
from maskllm.io import lease
from maskllm.io.digest import digest
from maskllm.io.record import require_made_from
from maskllm.io.storage import Location
from maskllm.model.fingerprint import files_fingerprint
from maskllm.model.loading import load_config, load_tokenizer
from maskllm.pipeline.executor import Executor
from maskllm.retrieval import search
from maskllm.retrieval.chunks import ChunkSource
from maskllm.retrieval.embedder import behaviour
from maskllm.retrieval.embedding import Embedding, delete_blocks
from maskllm.retrieval.index import RECORD, IndexFolder, IndexRecord

log = logging.getLogger(__name__)


def index_corpus(config: Config, executor: Executor) -> IndexRecord:
    folder = IndexFolder(Location(config.out))
    folder.root.require_output(RECORD)
    check_sources(config)
    tokenizer = load_tokenizer(config)
    reading = replace(config.section(TextOptions), data=(), skip_bad=False)
    with lease.writing(folder.root):
        record = _resumed(config, folder, digest(sources_fingerprint(config), *vars(reading).values()))
        preparation = Preparation(config, str(folder.tokens), tokenizer)
        if not record.sha256:
            folder.save(record)  # first, since it shows that the folder is ours
        stores = executor.tokenise(preparation).apply(config)
        return _fill(config, open_sources(stores, tokenizer), folder, record, executor)


def index_tokens(config: Config, stretches: Sequence[Stretch], out: Location, executor: Executor) -> None:
    folder = IndexFolder(out)
    data = digest([(stretch.corpus.fingerprint, stretch.span.stop) for stretch in stretches])
    _fill(config, stretches, folder, _resumed(config, folder, data), executor)


def embedder_of(config: Config) -> ModelOptions:
    return config.section(ModelOptions, model=config.embedder)


def checked_settings(config: Config) -> dict[str, Any]:
    """What decides the vectors, besides the text. An embedder or index type that cannot work is refused."""
    search.require_libraries()
    try:
        width = load_config(embedder_of(config)).get_text_config().hidden_size
    except UserError as error:
        raise UserError(str(error).replace("--model", "--embedder")) from error
    search.empty_index(config.index_type or "Flat", width)
    return {
        "--embedder": files_fingerprint(config.embedder),
        "--chunk-tokens": config.chunk_tokens,
        "--index-share": config.index_share,
    }


def _resumed(config: Config, folder: IndexFolder, data: str) -> IndexRecord:
    """The stored record if it has work to keep. Its files may have moved, so it takes their names anew."""
    names: dict[str, Any] = {"model": config.model, "embedder": config.embedder}
    made_from, stored = {"--data": data, **checked_settings(config)}, folder.load()
    if not stored or not (stored.sha256 or folder.embeddings.children()):
        return IndexRecord(made_from=made_from, **names)
    require_made_from(folder.root, "an index", stored.made_from, made_from)
    if stored.sha256:  # a type with "np" is searched as one without it is
        then = {"--index-type": stored.index_type.removesuffix("np"), "--train-chunks": stored.train_chunks}
        now = search.index_type(config, stored.indexed).removesuffix("np"), config.train_chunks
        require_made_from(folder.root, "an index", then, dict(zip(then, now, strict=True)))
    return replace(stored, **names)


def _fill(
    config: Config, stretches: Sequence[Stretch], folder: IndexFolder, record: IndexRecord, executor: Executor
) -> IndexRecord:
    source = ChunkSource.of(stretches, config.chunk_tokens, config)
    stores = folder.stores(source)
    if record.stores and [part[1:] for part in record.stores] != [part[1:] for part in stores]:
        raise UserError(f"{folder.root} holds an index of other tokens. Choose another --out.")
    if any(stretch.corpus.examples for stretch in stretches):
        log.warning("Chats and prompt/target pairs are indexed, and selected, as plain text.")
    embedder = executor.compute(partial(behaviour, embedder_of(config)))
    if record.sha256 or folder.embeddings.children():
        folder.require_embedder(record, embedder)
    record.stores, record.probe = stores, embedder.probe
    if record.sha256:
        folder.verified(record)
    else:
        record.chunks, record.train_chunks = len(source.open()), config.train_chunks
        record.indexed = math.ceil(config.index_share * record.chunks)
        record.index_type = search.index_type(config, record.indexed)
        training = min(config.train_chunks, record.indexed)
        search.empty_index(record.index_type, len(record.probe), training)
        folder.save(record)
        embedding = Embedding(source, record.indexed, embedder_of(config), folder.embeddings)
        executor.embed(embedding)
        record.sha256 = executor.compute(partial(_build, embedding, record, folder.vectors))
    folder.save(record)
    delete_blocks(folder.embeddings)
    return record


def _build(embedding: Embedding, record: IndexRecord, file: Location) -> str:
    with file.writing_file() as path:
        search.build(embedding, record.index_type, len(record.probe), record.train_chunks, path)
        return Location(path).checksum()
