"""`maskllm index`"""

import logging
import shlex
from contextlib import closing

from maskllm.config import Config
from maskllm.io.storage import Location
from ray_jobs.commands import Result
from ray_jobs.executor import OnRay

log = logging.getLogger(__name__)


def main(config: Config) -> Result:
    log.info("Loading the libraries, and checking the text and the embedder.")
    from maskllm.pipeline.indexing import index_corpus
    from maskllm.pipeline.spec import with_absolute_paths

    with closing(OnRay(config)) as executor:
        record = index_corpus(with_absolute_paths(config), executor)
    counts = {"chunks": record.chunks, "indexed": record.indexed, "index_type": record.index_type}
    return Result(
        counts | {"out": str(Location(config.out))},
        f"{record.indexed:,} of {record.chunks:,} chunks are in the {record.index_type} index {config.out}.\n"
        f"Next: maskllm select --index {shlex.quote(config.out)} --like SAMPLE --out TEXT",
    )
