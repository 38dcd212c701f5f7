"""The text and the prompts of `eval`, in each model's own tokens. One that cannot take them is refused."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

from maskllm.config.evaluate import EvalOptions
from maskllm.errors import UserError
from maskllm.evaluation.pairs import with_shared_labels
from maskllm.evaluation.passages import Task
from maskllm.evaluation.tasks import open_task
from maskllm.inference.prompts import load_prompts, with_ids
from maskllm.inference.replies import Prompt
from maskllm.model.loading import load_config, load_tokenizer, max_positions, window_length

PAPER_WINDOW = 4096


class ModelInputs(NamedTuple):
    config: PreTrainedConfig
    tokenizer: Any
    prompts: Sequence[Prompt]
    task: Task | None
    foreign: bool = False  # its vocabulary is not that of the first model


def read_requests(options: EvalOptions, most: int | None) -> list[Prompt]:
    """The first `most` of --prompts, each with the name of its file."""
    prompts = load_prompts(options, most)
    return with_shared_labels([x._replace(source=x.record.file) if x.record else x for x in prompts])


def model_inputs(
    options: EvalOptions, names: Sequence[str], prompts: Sequence[Prompt]
) -> dict[str, ModelInputs]:
    found: dict[str, ModelInputs] = {}
    for name in dict.fromkeys(names):
        own = replace(options, model=name)
        config, tokenizer = load_config(own), load_tokenizer(own)
        if found:
            found[name] = _beside(found[names[0]], ModelInputs(config, tokenizer, prompts, None), own)
        else:
            task = open_task(own, tokenizer, window_for(own, config)) if own.scores_data else None
            found[name] = ModelInputs(config, tokenizer, with_ids(prompts, own) if prompts else (), task)
    return found


def _beside(first: ModelInputs, other: ModelInputs, options: EvalOptions) -> ModelInputs:
    name, task, tokenizer, limit = options.model, first.task, other.tokenizer, max_positions(other.config)
    foreign = tokenizer.get_vocab() != first.tokenizer.get_vocab()
    other_logits = options.reference and logit_count(other.config) != logit_count(first.config)
    if (foreign and name == options.reference) or (other_logits and not foreign):
        raise UserError(
            f"{name} has another vocabulary than --model, so their predictions cannot be compared token by "
            "token. Give it to --compare, without --reference."
        )
    alike = (tokenizer.chat_template, limit) == (first.tokenizer.chat_template, max_positions(first.config))
    prompts = (
        first.prompts if (alike and not foreign) or not other.prompts else with_ids(other.prompts, options)
    )
    window = window_for(options, first.config)
    if task is None or not foreign:
        if task and window > (limit or window):
            raise UserError(f"{name} has {limit} positions, and the window is {window}. Set --seq-len.")
    elif options.objective != "causal":
        raise UserError(
            f"{name} has another vocabulary, so --objective {options.objective} would give it other "
            "targets than the rest. Score it on its own."
        )
    elif task.running_text:
        task = task.retokenised(first.tokenizer, tokenizer, limit)
    elif options.max_tokens or task.samples is not None:
        raise UserError(
            f"{name} has another vocabulary, so --max-tokens, a blend or a token store would give it "
            "other records than the rest. Give a file that holds just the records to score."
        )
    else:
        task = open_task(options, tokenizer, min(window, limit or window))
    return other._replace(prompts=prompts, task=task, foreign=foreign)


def window_for(options: EvalOptions, config: PreTrainedConfig) -> int:
    if options.seq_len is None and options.task not in ("perplexity", "lambada"):
        return min(PAPER_WINDOW, max_positions(config) or PAPER_WINDOW)
    return window_length(config, options.seq_len)


def logit_count(config: PreTrainedConfig) -> int:
    return int(config.get_text_config().vocab_size)
