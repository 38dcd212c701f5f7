"""What a model is to write: the prompts, if any, and the lengths."""

import logging
import random
from array import array
from dataclasses import dataclass
from typing import Any

from maskllm.config.generate import GenerationOptions
from maskllm.errors import UserError
from maskllm.inference.prompts import asked, load_prompts
from maskllm.inference.replies import Prompt
from maskllm.inference.turns import is_chat_model
from maskllm.model import loading

log = logging.getLogger(__name__)

LONGEST_TEXT = 1024  # new tokens in a document or a reply
LONGEST_PROMPT = 8192
MOST_PROMPTS = 200_000  # to sample replies to; every worker holds them all


@dataclass(frozen=True)
class GenerationJob:
    options: GenerationOptions
    limit: int  # of new tokens in one document
    context: int  # the most tokens of a prompt and its continuation
    prompts: list[Prompt]  # shuffled; empty where the model writes freely
    documents: int = 1  # in a part
    chat: bool = False  # whether the model takes turns
    once: bool = False  # whether each prompt gets one greedy reply


def job_for(options: GenerationOptions, once: bool = False, chat: bool | None = None) -> GenerationJob:
    """`chat` is given where earlier parts have settled it."""
    config, tokenizer = loading.load_config(options), loading.load_tokenizer(options)
    limit = min(LONGEST_TEXT, loading.window_length(config, options.seq_len))
    positions = loading.max_positions(config) or LONGEST_PROMPT + limit
    positions = positions if once else min(positions, LONGEST_PROMPT + limit)
    given = load_prompts(options, None if once else MOST_PROMPTS) if options.prompts else []
    if len(given) == MOST_PROMPTS and not once:
        log.warning("Only the first %s of --prompts are used.", f"{MOST_PROMPTS:,}")
    chat = is_chat_model(options, tokenizer) if chat is None else chat and bool(tokenizer.chat_template)
    prompts = []
    for prompt in given if once else (_or_opening(each, tokenizer, limit) for each in given):
        prompt = asked(prompt, tokenizer, chat and prompt.has_end, positions)
        if 0 < len(prompt.ids) < positions:
            prompts.append(prompt._replace(ids=array("i", prompt.ids), record=None))
    if given and not prompts:
        raise UserError(f"No prompt is shorter than {positions:,} tokens. Give shorter ones.")
    if len(prompts) < len(given):
        log.warning("%d prompts leave no room for a reply, and are left out.", len(given) - len(prompts))
    random.Random(options.seed).shuffle(prompts)
    longest = max((len(each.ids) for each in prompts), default=2 * LONGEST_TEXT)  # a question, in a template
    return GenerationJob(options, limit, min(positions, longest + limit), prompts, chat=chat, once=once)


def _or_opening(prompt: Prompt, tokenizer: Any, limit: int) -> Prompt:
    """Running text is no question, but its opening sets the subject."""
    if not prompt.record or prompt.record.is_example:
        return prompt
    opening = tokenizer(prompt.text[: 16 * limit], add_special_tokens=False, verbose=False)["input_ids"]
    return Prompt(content=tokenizer.decode(opening[: max(1, limit // 4)]), has_end=False)
