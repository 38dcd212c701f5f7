"""Writing one part of the text. A part depends only on the job and its number, so any worker can."""

import json
import random
from typing import Any, NamedTuple

from maskllm.data import Document, Encoder
from maskllm.errors import UserError
from maskllm.generation.job import GenerationJob
from maskllm.inference.engines import open_engine
from maskllm.inference.prompts import asked
from maskllm.inference.replies import Decoding, Prompt, Reply
from maskllm.inference.turns import around_question
from maskllm.model import loading


class WrittenPart(NamedTuple):
    lines: bytes
    documents: int
    tokens: int  # with the prompts'
    engine: str


class PartWriter:
    """Loads the model once, and writes any part."""

    def __init__(self, job: GenerationJob) -> None:
        self.job = job
        self.tokenizer: Any = loading.load_tokenizer(job.options)
        self._encoder = Encoder(self.tokenizer)
        # Two parts of full documents would do, but documents end early.
        requests = len(job.prompts) if job.once else 4 * job.documents
        self.engine = open_engine(job.options, job.context, requests)

    def __call__(self, part: int) -> WrittenPart:
        job, seeds = self.job, random.Random(f"{self.job.options.seed} {part}")
        # Left free, some models end nearly every text at its start token: SmolLM2-1.7B ends 99.8 % there.
        how = Decoding(float(not job.once), seeds.getrandbits(31), fewest=1, progress=False)
        prompts = self._prompts(part, how)
        replies = self.engine(prompts, job.limit, how._replace(seed=seeds.getrandbits(31)))
        pairs = zip(prompts, replies, strict=True)
        kept = [(*pair, record) for pair in pairs if pair[1].ids and (record := self._record(*pair))]
        lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for *_, record in kept)
        tokens = sum(len(prompt.ids) + len(reply.ids) for prompt, reply, _ in kept)
        return WrittenPart(lines.encode(errors="replace"), len(kept), tokens, self.engine.name)

    def _prompts(self, part: int, how: Decoding) -> list[Prompt]:
        tokenizer, given, count = self.tokenizer, self.job.prompts, self.job.documents
        if self.job.once:
            return given[part * count : (part + 1) * count]
        if given:
            return [given[(part * count + index) % len(given)] for index in range(count)]
        if not self.job.chat:
            start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
            if start is None:
                raise UserError("The tokenizer has no token that starts or ends a text. Give --prompts.")
            return [Prompt(ids=[start], has_end=False)] * count
        # Given a chat up to the place of the user's words, a chat model writes a question. A space before
        # them is part of their first token.
        opening = tokenizer(around_question(tokenizer)[0].rstrip(" "), add_special_tokens=False)["input_ids"]
        if not opening:
            raise UserError("The chat template puts nothing before a user's first words. Give --prompts.")
        written = self.engine(
            [Prompt(ids=opening)] * count, max(1, self.job.limit // 4), how._replace(role="user")
        )
        questions = filter(None, (each.text.strip() for each in written))
        prompts = (asked(Prompt(content=text), tokenizer, chat=True) for text in questions)
        return [prompt for prompt in prompts if len(prompt.ids) < self.job.context]

    def _record(self, prompt: Prompt, reply: Reply) -> dict[str, Any] | None:
        before, ids, decode = list(prompt.ids), [*reply.ids, *reply.ending], self.tokenizer.decode
        record: dict[str, Any]
        if not isinstance(prompt.content, str):
            document = Document("", messages=[*prompt.content, _turn(reply)], tools=prompt.tools)
            settings = {"tools": prompt.tools, "chat_template_kwargs": prompt.template_options}
            record = {"messages": document.messages} | {key: x for key, x in settings.items() if x}
        elif self.job.once:
            document = Document(decode(reply.ids, skip_special_tokens=True), prompt=prompt.content)
            if not document.text.strip():
                return None
            record = {"prompt": document.prompt, "completion": document.text}
        else:  # the token store puts its own marks around a document
            before, ids = before if prompt.content else [], reply.ids
            document = Document(decode(before + ids, skip_special_tokens=True))
            record = {"text": document.text}
        if max(ids) >= self._encoder.vocabulary:  # a row of the model's head that is no token
            return record
        return record | {"written": self._encoder.written(document, before, ids)}


def _turn(reply: Reply) -> dict[str, Any]:
    calls = [{"type": "function", "function": call._asdict()} for call in reply.calls]
    parts = {"reasoning": reply.reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": reply.text} | {name: part for name, part in parts.items() if part}
