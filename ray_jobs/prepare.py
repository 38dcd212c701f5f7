"""Tokenising on Ray Data: one task streams the text, every CPU tokenises, and the driver writes in order."""

import logging
import os
import pickle
import warnings
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import pyarrow
import ray
import ray.data
from ray.data.block import BlockMetadata

from maskllm.data.text.text_file import File
from maskllm.data.tokens.chunks import CHUNK, Chunk, encode_chunk
from maskllm.data.tokens.encoder import Encoder
from maskllm.data.tokens.writer import Chunks, StoreWriter
from ray_jobs.cluster import resources

_BLOCK = 2 * CHUNK  # bytes of text in one task
_BLOCKS_AHEAD = 8  # for each worker; this, and not the size of the text, sets the memory in use


def chunks_on_ray(writer: StoreWriter, workers: int, wait: float) -> Chunks:
    """The chunks that `writer` still needs, in order. Waits up to `wait` seconds for a free CPU."""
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
    return pyarrow.table({"chunk": [pickle.dumps(chunk) for chunk in chunks]})


def _unpacked(block: pyarrow.Table) -> Iterator[Chunk]:
    return (pickle.loads(cell.as_buffer()) for cell in block["chunk"])


def _tokenise(block: pyarrow.Table, encoder: list[Any]) -> pyarrow.Table:
    return _block(encode_chunk(chunk, _encoder(encoder[0])) for chunk in _unpacked(block))


@lru_cache(maxsize=1)
def _encoder(reference: Any) -> Encoder:
    """Kept between a worker's tasks: loading is slow, and the tokenizer remembers the words it has seen."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the task has one CPU
    encoder: Encoder = ray.get(reference)
    return encoder
