"""Writing one part of the text. A part depends only on the assignment and its number, so any worker can."""

import json
import logging
import random
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from maskllm.config.data import TextOptions
from maskllm.config.generate import GenerationOptions
from maskllm.data import Document, read_prompts
from maskllm.errors import UserError
from maskllm.generation.own_replies import as_learned
from maskllm.inference.engines import open_engine
from maskllm.inference.replies import prompt_ids
from maskllm.model import loading

log = logging.getLogger(__name__)

LONGEST_TEXT = 1024  # new tokens in a document or a reply
LONGEST_PROMPT = 8192
MOST_PROMPTS = 200_000  # every worker holds them all
_QUESTION = "<the question>"  # shows where a chat template puts the user's words


class Cue(NamedTuple):
    """What the model goes on from. With `messages` it replies to a chat; without, it continues a text."""

    ids: list[int]
    messages: list[dict[str, Any]] | None = None
    settings: dict[str, Any] | None = None  # the record's tools and template options


class WrittenPart(NamedTuple):
    lines: bytes
    documents: int
    tokens: int  # with the prompts'
    engine: str


@dataclass(frozen=True)
class GenerationJob:
    options: GenerationOptions
    limit: int  # of new tokens in one document
    context: int  # the most tokens of a prompt and its continuation
    cues: list[Cue]  # from --prompts, shuffled; empty where the model writes freely
    documents: int = 1  # in a part
    alone: bool = True  # whether an author has its GPU to itself
    greedy: bool = False  # for a sparse model's own replies, which are stored as tokens


def job_for(options: GenerationOptions) -> GenerationJob:
    config, tokenizer = loading.load_config(options), loading.load_tokenizer(options)
    limit = min(LONGEST_TEXT, loading.window_length(config, options.seq_len))
    positions = min(loading.max_positions(config) or LONGEST_PROMPT + limit, LONGEST_PROMPT + limit)
    cues = _read_cues(options, tokenizer, limit, positions) if options.prompts else []
    longest = max((len(cue.ids) for cue in cues), default=2 * LONGEST_TEXT)  # a question, in any template
    return GenerationJob(options, limit, min(positions, longest + limit), cues)


def _read_cues(options: GenerationOptions, tokenizer: Any, limit: int, positions: int) -> list[Cue]:
    records = read_prompts(
        TextOptions(data=options.prompts, encoding=options.encoding, skip_bad=options.skip_bad)
    )
    found = [_cue(record, tokenizer, limit) for record in islice(records, MOST_PROMPTS)]
    if len(found) == MOST_PROMPTS:
        log.warning("Only the first %s of --prompts are used.", f"{MOST_PROMPTS:,}")
    cues = [cue for cue in found if 0 < len(cue.ids) < positions]
    if not cues:
        raise UserError(f"None of --prompts is shorter than {positions:,} tokens. Give shorter ones.")
    if len(cues) < len(found):
        log.warning("%d of --prompts leave no room for a reply, and are left out.", len(found) - len(cues))
    random.Random(options.seed).shuffle(cues)
    return cues


def _cue(record: Document, tokenizer: Any, limit: int) -> Cue:
    if record.messages is not None:
        messages = list(record.messages)
        while messages and messages[-1]["role"] == "assistant":  # the model writes its own last reply
            messages.pop()
        if not messages:
            raise UserError(f"The chat at line {record.line} of --prompts has no question. Repair it.")
        settings = {"tools": record.tools, "chat_template_kwargs": record.template_options}
        ids = prompt_ids(tokenizer, messages, record.tools, **(record.template_options or {}))
        return Cue(ids, messages, {key: value for key, value in settings.items() if value})
    if record.prompt is not None and tokenizer.chat_template:
        return _asked(tokenizer, record.prompt)
    text = record.prompt
    if text is None:  # running text: its opening sets the subject
        opening = tokenizer(record.text[: 16 * limit], add_special_tokens=False, verbose=False)["input_ids"]
        text = tokenizer.decode(opening[: max(1, limit // 4)])
    ids = tokenizer(text, verbose=False)["input_ids"]
    return Cue(ids[:-1] if ids[-1:] == [tokenizer.eos_token_id] else ids)


def _asked(tokenizer: Any, question: str) -> Cue:
    return Cue(prompt_ids(tokenizer, question), [{"role": "user", "content": question}])


class PartWriter:
    """Loads the model once, and writes any part."""

    def __init__(self, assignment: GenerationJob) -> None:
        self.task = assignment
        self.tokenizer: Any = loading.load_tokenizer(assignment.options)
        self.sample = open_engine(assignment.options, self.tokenizer, assignment.context, assignment.alone)

    def __call__(self, part: int) -> WrittenPart:
        seeds = random.Random(f"{self.task.options.seed} {part}")
        cues = self._cues(part, seeds.getrandbits(31))
        limit, greedy = self.task.limit, self.task.greedy
        replies = self.sample([cue.ids for cue in cues], limit, seeds.getrandbits(31), greedy) if cues else []
        if greedy:
            replies = [as_learned(ids, limit, self.tokenizer.eos_token_id or 0) for ids in replies]
        kept = [(cue, ids) for cue, ids in zip(cues, replies, strict=True) if ids]
        lines = "".join(json.dumps(self._record(cue, ids), ensure_ascii=False) + "\n" for cue, ids in kept)
        tokens = sum(len(cue.ids) + len(ids) for cue, ids in kept)
        return WrittenPart(lines.encode(errors="replace"), len(kept), tokens, self.sample.name)

    def _cues(self, part: int, seed: int) -> list[Cue]:
        tokenizer, given, count = self.tokenizer, self.task.cues, self.task.documents
        if given:
            return [given[(part * count + index) % len(given)] for index in range(count)]
        if not tokenizer.chat_template:
            start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
            if start is None:
                raise UserError("The tokenizer has no token that starts or ends a text. Give --prompts.")
            return [Cue([start])] * count
        # Given a chat up to the place of the user's words, a chat model writes a question.
        rendered = tokenizer.apply_chat_template([{"role": "user", "content": _QUESTION}], tokenize=False)
        opening = tokenizer(rendered.partition(_QUESTION)[0], add_special_tokens=False)["input_ids"]
        written = self.sample([opening] * count, max(1, self.task.limit // 4), seed)
        questions = [tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in written]
        cues = [_asked(tokenizer, text) for text in questions if text]
        return [cue for cue in cues if len(cue.ids) < self.task.context]

    def _record(self, cue: Cue, ids: list[int]) -> dict[str, Any]:
        if self.task.greedy:
            return {"prompt_ids": cue.ids, "reply_ids": ids}
        if cue.messages is None:  # decoded together, since a first token can lose its space
            return {"text": self.tokenizer.decode(cue.ids + ids, skip_special_tokens=True)}
        reply = {"role": "assistant", "content": self.tokenizer.decode(ids)}  # a tool call's markers stay
        return {"messages": [*cue.messages, reply]} | (cue.settings or {})
