"""`--unloop`: an extension that learns on the sparse model's own greedy replies, and against their loops."""

import logging
from typing import Any

from maskllm.config import Config
from maskllm.config.export import ExportOptions
from maskllm.config.generate import GenerationOptions
from maskllm.data import Samples
from maskllm.errors import UserError
from maskllm.exports import export
from maskllm.generation.job import GenerationJob
from maskllm.generation.parts import Generation
from maskllm.inference.prompts import split_prompts
from maskllm.inference.turns import is_chat_model
from maskllm.learning.identity import UNLOOP, Identity
from maskllm.pipeline.executor import Executor
from maskllm.pipeline.inputs import Run
from maskllm.pipeline.text import Stores

log = logging.getLogger(__name__)

LONGEST_REPLY = 512  # tokens; most loops have begun by then
MOST_PROMPTS = 20_000  # every worker holds their replies in memory
_WHOLE = "whole"  # a file that marks the replies as all written


def first_step(config: Config, begun: Identity) -> int:
    """The steps of the run that `--unloop` extends; 0 without the flag."""
    if not config.unloop:
        return 0
    if not begun:
        raise UserError(
            f"--unloop extends a run, and {config.out} holds none. Run without it first, then add it with "
            "half as many --steps again."
        )
    first = begun["steps"] if config.steps > begun["steps"] else begun.get(UNLOOP)
    if not first:
        raise UserError(
            f"--unloop adds steps to the {begun['steps']} of {config.out}. "
            f"Raise --steps, for example to {begun['steps'] + -(-begun['steps'] // 2)}."
        )
    return int(first)


def require_chats(config: Config, tokenizer: Any, sample: Samples | None) -> None:
    """`sample` is of the user's training text, where this process has read some."""
    if not is_chat_model(config, tokenizer) or config.objective != "causal":
        raise UserError("--unloop needs a model with a chat template, and --objective causal. Leave it out.")
    if config.loss != "distill":
        raise UserError("--unloop needs a run that learns from the dense model, with --loss distill.")
    if sample and not config.share:
        found = split_prompts(sample, tokenizer, 8, sample.seq_len)
        if not any(prompt.has_end for prompt in found):
            raise UserError(
                "--unloop answers the prompts of the run's text, and --data has none. Start a run on chats, "
                "or with no --data."
            )


def write_replies(run: Run, stores: Stores, executor: Executor) -> str:
    """The folder of the replies that the added steps learn on."""
    config, tokenizer, first = run.config, run.loaded.tokenizer, run.identity[UNLOOP]
    place, train = run.folder.replies / str(config.steps), stores.open(config, tokenizer).train
    if not (place / _WHOLE).exists():
        log.info("The sparse model answers prompts of the training text.")
        limit = min(LONGEST_REPLY, train.seq_len // 2)
        typical = max(1, limit // 2)
        count = min(MOST_PROMPTS, (config.steps - first) * config.batch_size * train.seq_len // typical)
        prompts = split_prompts(train, tokenizer, count, train.seq_len - limit)
        if not prompts:
            raise UserError(
                "No prompt of the run's text leaves room for a reply in a window. Leave out --unloop and "
                "raise --steps, or start a run with a larger --seq-len."
            )
        if not (place / "model" / "config.json").exists():
            paths = {"mask": config.out, "out": str(place / "model")}
            executor.call(run, export, config.section(ExportOptions, format="hf", fp8_head=False, **paths))
        options = config.section(GenerationOptions, model=str(place / "model"), prompts=())
        task = GenerationJob(options, limit, train.seq_len, prompts, greedy=True)
        run.loaded.unload()  # the sampler loads its own
        executor.generate(Generation(options, place / "text", typical * len(prompts), task))
        (place / _WHOLE).write_bytes(b"")
    (place / "model").delete()
    return str(place / "text")
