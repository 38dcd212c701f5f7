"""Prompts: from the user's records, or from the tokens of a split."""

from collections.abc import Sequence
from itertools import islice, zip_longest
from typing import Any

from maskllm.config.common import ModelOptions
from maskllm.config.data import TextOptions
from maskllm.config.evaluate import PromptOptions
from maskllm.data import IGNORED, Document, Samples, read_prompts
from maskllm.data.text.chats import Json
from maskllm.data.text.documents import Broken
from maskllm.data.tokens.chat import render_prompt
from maskllm.errors import UserError
from maskllm.inference.reading import ReplyReader, read_text
from maskllm.inference.replies import Prompt
from maskllm.inference.response_template import ReplyFormat, calls_in
from maskllm.inference.turns import is_chat_model
from maskllm.model import loading

OPENING_TOKENS = 32  # of running text, for the model to continue
_CHARACTERS = 16  # for each position of the model: so many are tokenised before all of a long prompt is


def load_prompts(options: PromptOptions, most: int | None = None) -> list[Prompt]:
    """The first `most` of --prompts, with no tokens yet."""
    records = read_prompts(options.section(TextOptions, data=options.prompts, max_tokens=None))
    return [_expecting(_prompt(record), record) for record in islice(records, most)]


def with_ids(prompts: Sequence[Prompt], options: ModelOptions) -> list[Prompt]:
    """The prompts as this model is asked them. Each must leave room for a reply."""
    tokenizer = loading.load_tokenizer(options)
    positions = loading.max_positions(loading.load_config(options))
    chat, form, found = is_chat_model(options, tokenizer), ReplyReader(tokenizer, []).format, []
    for number, prompt in enumerate(prompts, 1):
        if prompt.record and (logged := _expecting(prompt, prompt.record, form)).calls != prompt.calls:
            prompt = logged  # a text is a call only if the model's own reply would be read as one
        found.append(prompt := asked(prompt, tokenizer, chat, positions))
        if positions and len(prompt.ids) >= positions:
            raise UserError(
                f"Prompt {number} leaves no room for a reply in the {positions:,} positions of "
                f"{options.model}. Shorten it, or leave it out."
            )
    return found


def asked(prompt: Prompt, tokenizer: Any, chat: bool, positions: int | None = None) -> Prompt:
    """The prompt with the tokens that ask for a reply. To a `chat` model, a text is a user's turn.

    Of a prompt that is far longer than `positions`, only enough is tokenised to show that.
    """
    if not chat and prompt.record and (plain := prompt.record.without_chat()).prompt is not None:
        prompt = prompt._replace(content=plain.prompt)
    content = prompt.content
    if isinstance(content, str) and not chat:
        ids = _ids(tokenizer, content, positions, special=True)
        return prompt._replace(ids=ids[:-1] if ids[1:] and ids[-1] == tokenizer.eos_token_id else ids)
    if not tokenizer.chat_template:
        raise UserError(
            f"The prompts are chats, and {tokenizer.name_or_path} has no chat template. Use the "
            "instruction-tuned model, or give plain prompts."
        )
    turns = [{"role": "user", "content": content}] if isinstance(content, str) else content
    try:
        text = render_prompt(tokenizer, turns, prompt.tools, prompt.template_options)
    except Broken as error:
        where = f"The prompt at line {prompt.record.line}" if prompt.record else "A prompt"
        raise UserError(f"{where} is unusable: {error}. Repair it.") from error
    return prompt._replace(content=turns, ids=_ids(tokenizer, text, positions, special=False))


def _ids(tokenizer: Any, text: str, positions: int | None, special: bool) -> list[int]:
    start = text[: positions and _CHARACTERS * positions]
    ids: list[int] = tokenizer(start, add_special_tokens=special, verbose=False)["input_ids"]
    is_enough = len(start) == len(text) or len(ids) > 2 * (positions or 0)
    return ids if is_enough else _ids(tokenizer, text, None, special)


def openings_of(split: Samples, tokenizer: Any, count: int, longest: int) -> list[Prompt]:
    """The first tokens of windows of running text, for a model to continue. Sources take turns."""
    by_source: dict[str, list[Prompt]] = {}
    for position in range(min(len(split), 4 * count)):
        found = by_source.setdefault(source := split.source(position), [])
        for ids, labels in split.row(position).segments():
            if labels[1] != IGNORED:  # or it opens with a prompt
                opening = ids[: max(1, min(OPENING_TOKENS, longest, len(ids) // 2))].tolist()
                text = tokenizer.decode(opening, skip_special_tokens=True)
                found.append(Prompt(text, has_end=False, ids=opening, source=source))
    return [each for turn in zip_longest(*by_source.values()) for each in turn if each][:count]


def _prompt(record: Document) -> Prompt:
    if record.messages is None:
        text = record.text if record.prompt is None else record.prompt
        return Prompt(text, text, record=record)
    if not (turns := _parted(record.messages)[0]):
        raise UserError(
            f"The chat at line {record.line} of --prompts has an answer and no prompt. Repair it."
        )
    return Prompt(turns[-1]["content"], turns, record.tools, None, record.template_options, record=record)


def _parted(messages: list[Json]) -> tuple[list[Json], Json]:
    """A chat up to the assistant's last words, and the first turn of those."""
    last: Json = {"content": ""}
    while messages and messages[-1]["role"] == "assistant":
        *messages, last = messages
    return messages, last


def _expecting(prompt: Prompt, record: Document, form: ReplyFormat | None = None) -> Prompt:
    """A logged answer can hold its reasoning and its calls as text."""
    turn = _parted(record.messages)[1] if record.messages else {"content": record.text * record.is_example}
    logged = read_text(turn["content"], tools=prompt.tools, form=form)
    calls = calls_in(turn) or logged.calls
    return prompt._replace(answer=logged.text if logged.text or calls else None, calls=calls)
