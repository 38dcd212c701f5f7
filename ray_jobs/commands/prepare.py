"""`maskllm prepare`"""

import shlex
from contextlib import closing, nullcontext
from dataclasses import replace

from maskllm.config import Config
from maskllm.data import check_sources
from maskllm.data.manifest import RECORDS
from maskllm.data.prepare import Preparation
from maskllm.io import lease
from maskllm.io.storage import Location
from ray_jobs.commands import Result
from ray_jobs.executor import OnRay


def main(config: Config) -> Result:
    has_text = check_sources(config)
    from maskllm.model import loading  # slow to import, so only once the data has been found

    if config.seq_len:
        loading.window_length(loading.load_config(config), config.seq_len)
    tokenizer, out = loading.load_tokenizer(config), Location(config.out)
    if has_text:
        out.require_output(*RECORDS)
    with (
        lease.writing(out) if has_text else nullcontext(),
        closing(OnRay(replace(config, device="cpu"))) as executor,
    ):
        prepared = executor.tokenise(Preparation(config, config.out, tokenizer), config.workers)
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
    return Result({**counts, "out": str(out) if has_text else None}, "\n".join(lines))
