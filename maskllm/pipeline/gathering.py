"""A run's first stage: tokenising the user's text, selecting from it, and having the model write more."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from maskllm.config.data import DataOptions
from maskllm.config.generate import GenerationOptions
from maskllm.data.prepare import Preparation, Prepared
from maskllm.data.samples.splits import open_splits, split_sources
from maskllm.errors import UserError
from maskllm.generation.parts import Generation
from maskllm.io.storage import Location
from maskllm.pipeline.executor import Executor
from maskllm.pipeline.indexing import index_tokens
from maskllm.pipeline.inputs import Run
from maskllm.pipeline.selecting import TEXT, select_text
from maskllm.pipeline.text import Stores, answering_options

log = logging.getLogger(__name__)


def gather(run: Run, to_generate: Sequence[int], executor: Executor) -> Stores:
    config, own = run.config, None
    if config.data or config.validation_data:
        words = config.data
        if config.answers_prompts:
            words = (_written(run, answering_options(config), "answers", None, executor),)
        options = config.section(DataOptions, data=words)
        own = executor.tokenise(Preparation(options, str(run.folder.tokens), run.loaded.tokenizer))
    if own and config.data and not run.folder.prior.exists():
        open_splits(own.apply(config), run.loaded.tokenizer, config.seq_len).overflow().require_few_lost()
    selected = _select(run, own, executor) if own and config.like else ""
    generated = tuple(_generate(run, index, tokens, executor) for index, tokens in enumerate(to_generate))
    return Stores(own, generated, selected)


def _generate(run: Run, index: int, tokens: int, executor: Executor) -> str:
    seed = (run.config.seed + index * 1_000_003) % 2**31
    return _written(run, run.config.section(GenerationOptions, seed=seed), str(index), tokens, executor)


def _written(run: Run, options: GenerationOptions, name: str, tokens: int | None, executor: Executor) -> str:
    place = run.folder.generated / name
    if not (generation := Generation(options, place / "text", tokens)).finished:
        run.loaded.unload()  # the engine loads its own
        executor.generate(generation)
    return _tokenise(run, place / "text", place / "tokens", executor)


def _select(run: Run, own: Prepared, executor: Executor) -> str:
    """Index the training split, and select as much as the steps need."""
    config, folder, text = own.apply(run.config), run.folder, run.folder.selected / "text"
    if not (text / TEXT).exists():
        log.info("Indexing the training split of --data, to select the text that is nearest to --like.")
        train, _, _ = split_sources(config, run.loaded.tokenizer, config.seq_len)
        index_tokens(config, train, folder.index, executor)
        windows = max(round((1 - config.share) * config.steps * config.batch_size), 1)
        asked = replace(
            config, index=str(folder.index), out=str(text), max_tokens=(windows + 1) * config.seq_len
        )
        tokens = select_text(asked, executor, config).tokens
        if tokens < config.seq_len:
            text.delete()
            raise UserError(
                f"--like selects {tokens:,} tokens, and one window needs {config.seq_len:,}. Give a longer "
                "sample, more --neighbours, or a smaller --seq-len."
            )
        log.info("Selected %s tokens.", f"{tokens:,}")
    return _tokenise(run, text / TEXT, folder.selected / "tokens", executor)


def _tokenise(run: Run, text: Location, store: Location, executor: Executor) -> str:
    executor.tokenise(Preparation(DataOptions(data=(str(text),)), str(store), run.loaded.tokenizer))
    return str(store)
