"""All that calls FAISS: choosing an index type, filling an index, and searching it."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from maskllm.config.retrieval import IndexOptions, SearchOptions
from maskllm.errors import UserError
from maskllm.retrieval.embedding import BLOCK, Embedding, spread

log = logging.getLogger(__name__)

MOST_EXACT = 1_000_000  # chunks: 1.5 GB of the default embedder's vectors
_PER_LIST = 39  # the fewest training vectors that FAISS asks for
_CODES = 256  # of a product quantiser, each of which needs a training vector


def require_libraries() -> None:
    if not (find_spec("faiss") and find_spec("sentence_transformers")):
        raise UserError(
            "Indexing and selecting need more packages. Run `pip install faiss-cpu sentence-transformers`."
        )


def faiss() -> Any:
    return import_module("faiss")


def index_type(options: IndexOptions, chunks: int) -> str:
    if options.index_type or chunks <= MOST_EXACT:
        return options.index_type or "Flat"
    lists = max(1, min(4 * math.isqrt(chunks), options.train_chunks // _PER_LIST))
    return (
        f"OPQ32_128,IVF{1 << lists.bit_length() - 1},PQ32np"  # np: skip a slow training that no search uses
    )


def empty_index(kind: str, dimensions: int, training: int | None = None) -> Any:
    """Refuses a type that FAISS does not know, or that cannot be trained on so few vectors."""
    with _explained(kind):
        index = faiss().index_factory(dimensions, kind)
    lists = getattr(faiss().try_extract_index_ivf(index), "nlist", 0)
    if training is not None and training < (needed := max(lists, _CODES * ("PQ" in kind))):
        raise UserError(
            f"--index-type {kind} needs {needed:,} chunks to train on, and has {training:,}. Use a smaller "
            "type such as Flat, more text, or a larger --train-chunks."
        )
    return index


def build(embedding: Embedding, kind: str, dimensions: int, train_chunks: int, path: Path) -> None:
    """Vectors are added in order, so the file does not depend on who embedded them."""
    index = empty_index(kind, dimensions)
    with _explained(kind), _reproducibly(kind):
        if not index.is_trained:
            count = min(train_chunks, embedding.count)
            log.info("Training the %s index on %s chunks.", kind, f"{count:,}")
            places = spread(np.arange(count), count, embedding.count)
            blocks = enumerate(embedding.blocks("Sampling"))
            index.train(np.concatenate([own[places[places // BLOCK == n] % BLOCK] for n, own in blocks]))
        for vectors in embedding.blocks("Indexing"):
            index.add(vectors)
    faiss().write_index(index, str(path))


def open_index(path: Path, options: SearchOptions) -> Any:
    index = faiss().read_index(str(path))
    settings = {"nprobe": options.nprobe} | dict.fromkeys(
        ("efSearch", "quantizer_efSearch"), options.ef_search
    )
    for name, value in settings.items():
        with suppress(RuntimeError):  # each is for some types only
            faiss().ParameterSpace().set_index_parameter(index, name, value)
    return index


@contextmanager
def _reproducibly(kind: str) -> Iterator[None]:
    """Threads that build one graph together link it in another order each time."""
    threads = faiss().omp_get_max_threads()
    faiss().omp_set_num_threads(1 if any(graph in kind for graph in ("HNSW", "NSG")) else threads)
    try:
        yield
    finally:
        faiss().omp_set_num_threads(threads)


@contextmanager
def _explained(kind: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).rpartition(": ")[2].strip().rstrip(".")
        raise UserError(
            f"FAISS cannot build --index-type {kind} ({cause}). Use one such as Flat, HNSW32 or IVF64,PQ32np."
        ) from error
