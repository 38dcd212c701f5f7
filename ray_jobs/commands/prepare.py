"""`maskllm prepare`"""

import shlex
from contextlib import nullcontext

from maskllm.config import Config
from maskllm.data import check_sources
from maskllm.storage import Location
from ray_jobs import cluster
from ray_jobs.commands import Result
from ray_jobs.prepare import Preparation


def main(config: Config) -> Result:
    has_text = check_sources(config)
    from maskllm import models  # slow to import, so only once the data has been found

    if config.seq_len:
        models.window_length(models.load_config(config), config.seq_len)
    preparation = Preparation(config, config.out, models.load_tokenizer(config))
    with nullcontext() if preparation.finished else cluster.connect(config):
        prepared = preparation.run(config.workers)
    data = [config.out] if has_text else list(config.data)
    where = f"are in {config.out}" if has_text else "are read where they are, so nothing was written"
    lines = [f"{prepared.tokens:,} tokens of {prepared.documents:,} documents {where}."]
    if config.seq_len:  # a store serves any window length
        lines.append(f"That is about {prepared.tokens // config.seq_len:,} windows of {config.seq_len:,}.")
    if prepared.skipped:
        lines.append(f"Broken records or files skipped: {prepared.skipped:,}.")
    lines.append(
        f"Next: {shlex.join(['maskllm', 'run', '--model', config.model, '--data', *data])} --out RUN"
    )
    counts = {"documents": prepared.documents, "tokens": prepared.tokens, "skipped": prepared.skipped}
    return Result({**counts, "out": str(Location(config.out)) if has_text else None}, "\n".join(lines))
