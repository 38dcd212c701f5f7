"""Writing one part of the text. A part depends only on the job and its number, so any worker can."""

import json
import logging
import random
from dataclasses import dataclass
from typing import Any, NamedTuple

from maskllm.config.generate import GenerationOptions
from maskllm.errors import UserError
from maskllm.generation.own_replies import as_learned
from maskllm.inference.engines import open_engine
from maskllm.inference.prompts import asked, load_prompts
from maskllm.inference.replies import Decoding, Prompt
from maskllm.model import loading

log = logging.getLogger(__name__)

LONGEST_TEXT = 1024  # new tokens in a document or a reply
LONGEST_PROMPT = 8192
MOST_PROMPTS = 200_000  # every worker holds them all
_QUESTION = "<the question>"  # shows where a chat template puts the user's words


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
    prompts: list[Prompt]  # from --prompts, shuffled; empty where the model writes freely
    documents: int = 1  # in a part
    alone: bool = True  # whether an engine has its GPU to itself
    greedy: bool = False  # for a sparse model's own replies, which are stored as tokens


def job_for(options: GenerationOptions) -> GenerationJob:
    config, tokenizer = loading.load_config(options), loading.load_tokenizer(options)
    limit = min(LONGEST_TEXT, loading.window_length(config, options.seq_len))
    positions = min(loading.max_positions(config) or LONGEST_PROMPT + limit, LONGEST_PROMPT + limit)
    prompts = _read_prompts(options, tokenizer, limit, positions) if options.prompts else []
    longest = max((len(each.ids) for each in prompts), default=2 * LONGEST_TEXT)  # a question, in a template
    return GenerationJob(options, limit, min(positions, longest + limit), prompts)


def _read_prompts(options: GenerationOptions, tokenizer: Any, limit: int, positions: int) -> list[Prompt]:
    found = [_with_ids(prompt, tokenizer, limit) for prompt in load_prompts(options, MOST_PROMPTS)]
    if len(found) == MOST_PROMPTS:
        log.warning("Only the first %s of --prompts are used.", f"{MOST_PROMPTS:,}")
    kept = [prompt for prompt in found if 0 < len(prompt.ids) < positions]
    if not kept:
        raise UserError(f"None of --prompts is shorter than {positions:,} tokens. Give shorter ones.")
    if len(kept) < len(found):
        log.warning("%d of --prompts leave no room for a reply, and are left out.", len(found) - len(kept))
    random.Random(options.seed).shuffle(kept)
    return kept


def _with_ids(prompt: Prompt, tokenizer: Any, limit: int) -> Prompt:
    if (record := prompt.record) and not record.is_example:  # running text: its opening sets the subject
        opening = tokenizer(record.text[: 16 * limit], add_special_tokens=False, verbose=False)["input_ids"]
        prompt = Prompt(content=tokenizer.decode(opening[: max(1, limit // 4)]), has_end=False)
    return asked(prompt._replace(record=None), tokenizer, prompt.has_end and bool(tokenizer.chat_template))


class PartWriter:
    """Loads the model once, and writes any part."""

    def __init__(self, job: GenerationJob) -> None:
        self.job = job
        self.tokenizer: Any = loading.load_tokenizer(job.options)
        self.engine = open_engine(job.options, job.context, job.alone)

    def __call__(self, part: int) -> WrittenPart:
        job, seeds = self.job, random.Random(f"{self.job.options.seed} {part}")
        # Left free, some models end nearly every text at its start token: SmolLM2-1.7B ends 99.8 % there.
        how = Decoding(float(not job.greedy), seeds.getrandbits(31), fewest=1, progress=False)
        prompts = self._prompts(part, how)
        replies = [
            each.ids for each in self.engine(prompts, job.limit, how._replace(seed=seeds.getrandbits(31)))
        ]
        if job.greedy:
            replies = [as_learned(ids, job.limit, self.tokenizer.eos_token_id or 0) for ids in replies]
        kept = [(prompt, ids) for prompt, ids in zip(prompts, replies, strict=True) if ids]
        lines = "".join(json.dumps(self._record(*each), ensure_ascii=False) + "\n" for each in kept)
        tokens = sum(len(prompt.ids) + len(ids) for prompt, ids in kept)
        return WrittenPart(lines.encode(errors="replace"), len(kept), tokens, self.engine.name)

    def _prompts(self, part: int, how: Decoding) -> list[Prompt]:
        tokenizer, given, count = self.tokenizer, self.job.prompts, self.job.documents
        if given:
            return [given[(part * count + index) % len(given)] for index in range(count)]
        if not tokenizer.chat_template:
            start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
            if start is None:
                raise UserError("The tokenizer has no token that starts or ends a text. Give --prompts.")
            return [Prompt(ids=[start], has_end=False)] * count
        # Given a chat up to the place of the user's words, a chat model writes a question.
        rendered = tokenizer.apply_chat_template([{"role": "user", "content": _QUESTION}], tokenize=False)
        opening = tokenizer(rendered.partition(_QUESTION)[0], add_special_tokens=False)["input_ids"]
        written = self.engine([Prompt(ids=opening)] * count, max(1, self.job.limit // 4), how)
        prompts = [
            asked(Prompt(content=text), tokenizer, True) for each in written if (text := each.text.strip())
        ]
        return [prompt for prompt in prompts if len(prompt.ids) < self.job.context]

    def _record(self, prompt: Prompt, ids: list[int]) -> dict[str, Any]:
        if self.job.greedy:
            return {"prompt_ids": prompt.ids, "reply_ids": ids}
        if isinstance(prompt.content, str):  # decoded together, since a first token can lose its space
            return {"text": self.tokenizer.decode([*prompt.ids, *ids], skip_special_tokens=True)}
        reply = {"role": "assistant", "content": self.tokenizer.decode(ids)}  # a tool call's markers stay
        settings = {"tools": prompt.tools, "chat_template_kwargs": prompt.template_options}
        return {"messages": [*prompt.content, reply]} | {key: x for key, x in settings.items() if x}
