"""`maskllm generate`"""

import logging
import shlex
from contextlib import closing

from maskllm.config import Config
from maskllm.io import lease
from maskllm.io.generated import RECORD
from maskllm.io.storage import Location
from ray_jobs.commands import Result
from ray_jobs.executor import OnRay

log = logging.getLogger(__name__)


def main(config: Config) -> Result:
    log.info("Loading the libraries, and checking the model.")
    from maskllm.generation.parts import Generation
    from maskllm.pipeline.spec import with_absolute_paths

    assert config.max_tokens
    out = Location(config.out)
    out.require_output(RECORD)
    with lease.writing(out):
        generation = Generation(with_absolute_paths(config), out, config.max_tokens)
        with closing(OnRay(config)) as executor:
            done = generation.done if generation.finished else executor.generate(generation)
    run = shlex.join(["maskllm", "run", "--model", config.model, "--data", config.out])
    text = (
        f"{done.tokens:,} tokens of {done.documents:,} documents are in {config.out}.\nNext: {run} --out RUN"
    )
    return Result({"documents": done.documents, "tokens": done.tokens, "out": str(out)}, text)
