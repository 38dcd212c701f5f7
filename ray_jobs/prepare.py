"""Tokenising on Ray Data: one task streams the text, every CPU tokenises, and the driver writes in order."""

from __future__ import annotations

import logging
import os
import pickle
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

from maskllm.config import Config
from maskllm.config.data import DataOptions, PrepareOptions
from maskllm.data import manifest
from maskllm.data.chunks import CHUNK, Chunk, encode_chunk
from maskllm.data.encoder import Encoder
from maskllm.data.opening import open_corpus
from maskllm.data.parts import File
from maskllm.data.sources import Source, find_sources, token_limits
from maskllm.data.writer import Chunks, StoreWriter, require_empty
from maskllm.errors import UserError
from maskllm.storage import Location

if TYPE_CHECKING:
    import pyarrow
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)
Options = TypeVar("Options", bound=DataOptions)

_BLOCK = 2 * CHUNK  # bytes of text in one task
_BLOCKS_AHEAD = 8  # for each worker; this, and not the size of the text, sets the memory in use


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
    """The stores that a config needs under `out`. Making one does all the quick refusals, and needs no Ray.

    One source becomes `out` itself. Several become numbered folders, and a file that blends them.
    """

    def __init__(self, config: Config, out: str, tokenizer: PreTrainedTokenizerBase) -> None:
        self._out, self._wait = Location(out), config.wait_for_resources
        self._groups = [
            find_sources(words) if words else []
            for words in (config.data, config.validation_data, config.test_data)
        ]
        limits = token_limits(self._groups[0], config.max_tokens)
        sources = [source for group in self._groups for source in group]
        self._is_blend = len(sources) > 1 and any(source.kind == "text" for source in sources)
        if self._is_blend:
            require_empty(self._out, manifest.BLEND)
        self._writers: dict[int, StoreWriter] = {}
        self._sizes: dict[int, tuple[int, int]] = {}
        for index, source in enumerate(sources):
            if source.kind == "text":
                limit = limits[index] if index < len(limits) else None
                self._writers[index] = StoreWriter(source, config, tokenizer, self._folder(index), limit)
            else:
                corpus = open_corpus(source, config, tokenizer, None)
                self._sizes[index] = len(corpus.ends), len(corpus.tokens)

    @property
    def finished(self) -> bool:
        return all(writer.finished for writer in self._writers.values())

    def run(self, workers: int = PrepareOptions.workers) -> Prepared:
        """Needs a Ray that is up, unless `finished`."""
        numbers = iter(range(sum(map(len, self._groups))))
        members = [[self._member(next(numbers), source) for source in group] for group in self._groups]
        if self._is_blend:
            manifest.write_blend(self._out, members[0])
        try:
            for index, writer in self._writers.items():
                self._fill(index, writer, workers)
        except UserError:
            if self._out.children() == [self._out / manifest.BLEND]:
                (self._out / manifest.BLEND).delete()
            raise
        data, validation, test = (
            tuple(str(word) for member in group for word in member if word is not None) for group in members
        )
        documents, tokens = map(
            sum, zip(*(self._sizes[index] for index in range(len(members[0]))), strict=True)
        )
        skipped = sum(writer.manifest.origin.skipped for writer in self._writers.values())
        return Prepared(data, validation, test, documents, tokens, skipped)

    def _fill(self, index: int, writer: StoreWriter, workers: int) -> None:
        stored = writer.manifest
        if writer.finished:
            log.info("Reusing the tokens in %s.", self._folder(index))
        else:
            if stored.shards:
                log.info("Going on after the %s tokens in %s.", f"{stored.tokens:,}", self._folder(index))
            writer.write(_chunks_on_ray(writer, workers, self._wait))
        self._sizes[index] = stored.documents, stored.tokens

    def _folder(self, index: int) -> Location:
        return self._out / str(index) if self._is_blend else self._out

    def _member(self, index: int, source: Source) -> tuple[float | None, str]:
        return source.weight, str(self._folder(index) if source.kind == "text" else Location(source.name))


def prepare(config: Config, out: str, workers: int = PrepareOptions.workers) -> Prepared:
    """Tokenise on the Ray that is up. Data that is tokens already stays where it is."""
    from maskllm.models import load_tokenizer

    return Preparation(config, out, load_tokenizer(config)).run(workers)


def _chunks_on_ray(writer: StoreWriter, workers: int, wait: float) -> Chunks:
    import ray
    import ray.data
    from ray.data.block import BlockMetadata

    from ray_jobs import resources

    resources.place(resources.Request(1, cpus=1, gpu=False), wait)  # Ray Data would wait for a CPU in silence
    workers = min(workers, int(resources.total("CPU")))
    reading = writer.reading()

    class Text(ray.data.Datasource):
        def estimate_inmemory_data_size(self) -> None:
            return None

        def get_read_tasks(self, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
            unknown = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None)
            return [ray.data.ReadTask(lambda: (_block([chunk]) for chunk in reading.chunks()), unknown)]

    # A local file may be on this node alone. The reader asks for no CPU, since a cluster's head has none.
    local = any(isinstance(part, File) and part.location.is_local for part in reading.parts)
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()} if local else None
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "The maximum number of concurrent tasks")  # said of any short text
    context = ray.data.DataContext.get_current().copy()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = _BLOCK
    context.execution_options.preserve_order = True
    memory = (workers + 1) * _BLOCKS_AHEAD * _BLOCK
    context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
        object_store_memory=memory
    )
    source = Text()  # type: ignore[no-untyped-call]
    with ray.data.DataContext.current(context):
        text = ray.data.read_datasource(source, num_cpus=0, override_num_blocks=1, label_selector=here)
        tokens = text.map_batches(
            _tokenise,
            fn_args=([ray.put(writer.encoder)],),
            batch_size=None,
            batch_format="pyarrow",
            compute=ray.data.TaskPoolStrategy(size=workers),
            num_cpus=1,
        )
    for block in tokens.iter_batches(batch_size=None, batch_format="pyarrow"):
        yield from _unpacked(block)


def _block(chunks: Iterable[Chunk]) -> pyarrow.Table:
    import pyarrow

    return pyarrow.table({"chunk": [pickle.dumps(chunk) for chunk in chunks]})


def _unpacked(block: pyarrow.Table) -> Iterator[Chunk]:
    return (pickle.loads(cell.as_buffer()) for cell in block["chunk"])


def _tokenise(block: pyarrow.Table, encoder: list[Any]) -> pyarrow.Table:
    return _block(encode_chunk(chunk, _encoder(encoder[0])) for chunk in _unpacked(block))


@lru_cache(maxsize=1)
def _encoder(reference: Any) -> Encoder:
    """Kept between a worker's tasks: loading is slow, and the tokenizer remembers the words it has seen."""
    import ray

    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the task has one CPU
    encoder: Encoder = ray.get(reference)
    return encoder
