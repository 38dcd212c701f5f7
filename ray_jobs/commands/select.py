"""`maskllm select`"""

import logging
import shlex
from contextlib import closing

from maskllm.config import Config
from maskllm.data.text.own_folders import SELECTION
from maskllm.io import lease
from maskllm.io.storage import Location
from ray_jobs.commands import Result
from ray_jobs.executor import OnRay

log = logging.getLogger(__name__)


def main(config: Config) -> Result:
    log.info("Loading the libraries, and checking the index and the sample.")
    from maskllm.pipeline.selecting import TABLE, TEXT, select_text
    from maskllm.pipeline.spec import with_absolute_paths

    out, text = Location(config.out), f"{config.out.rstrip('/')}/{TEXT}"
    out.require_output(SELECTION)
    with lease.writing(out), closing(OnRay(config)) as executor:
        selected = select_text(with_absolute_paths(config), executor)
    return Result(
        selected._asdict() | {"text": str(out / TEXT), "neighbours": str(out / TABLE)},
        f"{selected.tokens:,} tokens in {selected.documents:,} passages are in {text}.\n"
        f"Next: maskllm run --model MODEL --data {shlex.quote(text)} --out RUN",
    )
