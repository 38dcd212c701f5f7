"""Prompts: from the user's records, or from the tokens of a split."""

import json
from collections.abc import Sequence
from itertools import islice, zip_longest
from typing import Any

import numpy as np

from maskllm.config.data import TextOptions
from maskllm.data import IGNORED, Document, Samples, read_prompts
from maskllm.errors import UserError
from maskllm.inference.replies import Prompt

__all__ = ["Prompt"]

OPENING_TOKENS = 32  # of running text, for the model to continue
SHOWN_CHARACTERS = 600  # of a prompt's end


def load_prompts(options: Any, most: int | None = None) -> list[Prompt]:
    """The first `most` of --prompts, with no tokens yet."""
    records = read_prompts(options.section(TextOptions, data=options.prompts, max_tokens=None))
    return [_prompt(record) for record in islice(records, most or getattr(options, "max_prompts", None))]


def asked(prompt: Prompt, tokenizer: Any, chat: bool) -> Prompt:
    """The prompt with the tokens that ask for a reply. To a `chat` model, a text is a user's turn."""
    if isinstance(content := prompt.content, str):
        if not chat:
            ids = tokenizer(content, verbose=False)["input_ids"]
            return prompt._replace(ids=ids[:-1] if ids[1:] and ids[-1] == tokenizer.eos_token_id else ids)
        content = [{"role": "user", "content": content}]
    if not tokenizer.chat_template:
        raise UserError(
            f"The prompts are chats, and {tokenizer.name_or_path} has no chat template. Use the "
            "instruction-tuned model, or give plain prompts."
        )
    settings = (prompt.template_options or {}) | {"add_generation_prompt": True, "tokenize": False}
    try:
        text = tokenizer.apply_chat_template(content, tools=prompt.tools, **settings)
    except Exception as error:  # a template can raise anything
        raise UserError(
            f"The model's chat template refuses a prompt ({error}). Repair the prompt."
        ) from error
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    return prompt._replace(content=content, ids=ids)


def tokenised(prompts: Sequence[Prompt], tokenizer: Any, positions: int | None) -> list[list[int]]:
    found = [list(asked(prompt, tokenizer, bool(tokenizer.chat_template)).ids) for prompt in prompts]
    for number, ids in enumerate(found, 1):
        if positions and len(ids) >= positions:
            raise UserError(
                f"Prompt {number} has {len(ids):,} tokens, which leaves no room for a reply in the "
                f"{positions:,} positions of {tokenizer.name_or_path}. Shorten it, or leave it out."
            )
    return found


def held_out_prompts(
    test: Samples, tokenizer: Any, count: int, longest: int
) -> list[tuple[Prompt, list[int]]]:
    """Each example up to its first answer, or the opening of a window of running text. Sources take turns."""
    by_source: dict[str, list[tuple[Prompt, list[int]]]] = {}
    for position in range(min(len(test), 4 * count)):
        found = by_source.setdefault(test.source(position), [])
        row = test.row(position)
        starts = np.flatnonzero(row.position_ids == 0)[1:]
        for ids, labels in zip(np.split(row.input_ids, starts), np.split(row.labels, starts), strict=True):
            scored = np.r_[False, labels[1:] != IGNORED, False]
            first = int(scored.argmax())
            if 1 < first <= longest:
                end = first + int(scored[first:].argmin())
                answer = tokenizer.decode(ids[first:end], skip_special_tokens=True)
                prompt = Prompt(
                    _ending(tokenizer.decode(ids[:first], skip_special_tokens=True)), answer=answer
                )
                found.append((prompt, ids[:first].tolist()))
            elif first == 1:
                opening = ids[: max(1, min(OPENING_TOKENS, longest, len(ids) // 2))].tolist()
                found.append(
                    (Prompt(tokenizer.decode(opening, skip_special_tokens=True), has_end=False), opening)
                )
    return [each for turn in zip_longest(*by_source.values()) for each in turn if each][:count]


def _prompt(record: Document) -> Prompt:
    if record.messages is None:
        text, answer = (record.text, None) if record.prompt is None else (record.prompt, record.text or None)
        return Prompt(_ending(text), text, answer=answer, record=record)
    messages, answer = record.messages, None
    while messages and messages[-1]["role"] == "assistant":
        *messages, last = messages
        calls = [call.get("function", call) for call in last.get("tool_calls") or ()]
        answer = "\n".join(map(json.dumps, calls)) or last["content"] or None
    if not messages:
        raise UserError(
            f"The chat at line {record.line} of --prompts has an answer and no prompt. Repair it."
        )
    return Prompt(
        _ending(messages[-1]["content"]),
        messages,
        record.tools,
        answer,
        record.template_options,
        record=record,
    )


def _ending(text: str) -> str:
    return text if len(text) <= SHOWN_CHARACTERS else f"…{text[-SHOWN_CHARACTERS:]}"
