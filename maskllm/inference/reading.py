"""Reading what a model wrote, in its own format: where it ends, its reasoning, its calls and its answer."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from maskllm.data.text.chats import REASONINGS
from maskllm.inference.replies import Prompt, Reply
from maskllm.inference.response_template import PARSE_ERRORS, USUAL_FORMAT, ReplyFormat, calls_in, format_of
from maskllm.inference.turns import stop_tokens, turn_end

_PREFILLED = 16  # of a prompt's last tokens; they can open the model's reasoning for it


class ReplyReader:
    def __init__(self, tokenizer: Any, settings: list[Any], role: str = "assistant") -> None:
        """`settings` are the configs that name stop tokens, and `role` is whose turn the model writes."""
        self._tokenizer, self._role, self._end = tokenizer, role, turn_end(tokenizer, role)
        self._special = {n: x.content for n, x in tokenizer.added_tokens_decoder.items() if x.special}
        self.format = format_of(tokenizer, self._end)
        if shipped := getattr(tokenizer, "response_template", None):
            self.format = self.format._replace(template=load_response_template(shipped), reasoning={})
        self.stops = stop_tokens(tokenizer, settings, role)
        self.stops += [token for token, text in self._special.items() if text == self.format.call_end]
        self.end_words = "" if self._end in tokenizer.get_added_vocab() else self._end  # where no token does

    def __call__(self, prompt: Prompt, written: Sequence[int]) -> Reply:
        decode, ids = self._tokenizer.decode, list(written)
        end = next((place for place, token in enumerate(ids) if token in self.stops), len(ids))
        ids, ending = ids[:end], ids[end : end + 1]
        text = decode(ids)
        if prompt.has_end and self._end and self._end in text:  # in plain words, so no engine stopped at it
            last = bisect_left(range(end), True, key=lambda count: self._end in decode(ids[:count]))
            text = text.partition(self._end)[0]
            first = bisect_left(range(last), len(text), key=lambda count: len(decode(ids[:count])))
            ids, ending = ids[:first], ids[first:last]
        reply = Reply(ids, _whole_characters(text, bool(ending)), bool(ending), ending=ending)
        if prompt.has_end and self._role == "assistant":
            before = decode(list(prompt.ids[-_PREFILLED:] if self.format.reasoning else prompt.ids))
            reply = _parsed(reply, self.format, before, prompt.tools)
        text = reply.text
        for token in self._special.keys() & set(ids):
            text = text.replace(self._special[token], "")
        return reply._replace(text=text.strip() if reply.calls or reply.reasoning else text)


def _whole_characters(text: str, stopped: bool) -> str:
    """A limit can cut a character in two. vLLM leaves that half out, and other engines show it as U+FFFD."""
    return text if stopped else text.rstrip("\ufffd")


def read_text(
    text: str, stopped: bool = True, tools: list[Any] | None = None, form: ReplyFormat | None = None
) -> Reply:
    """A reply that comes without its tokens: from a server, or from a log."""
    reply = _parsed(Reply([], _whole_characters(text, stopped), stopped), form or USUAL_FORMAT, "", tools)
    return reply._replace(text=reply.text.strip()) if reply.calls or reply.reasoning else reply


def _parsed(reply: Reply, form: ReplyFormat, before: str, tools: list[Any] | None) -> Reply:
    text = reply.text
    if form.reasoning:  # of the prompt, only a mark that opens the reasoning counts
        opened = (
            a for a, b in form.reasoning.items() if before.rstrip().endswith(a) or _only_closes(text, a, b)
        )
        before, text = "", next(opened, "") + text
    try:
        message = parse_response(text, form.template, prefix=before, tools=tools)
        calls = calls_in(message)
    except PARSE_ERRORS:
        return reply._replace(unreadable=True)
    answer = str(message.get("content", ""))
    reasoning = "".join(str(message.get(name, "")) for name in REASONINGS).strip()
    unfinished = not reply.stopped if calls else bool(reasoning and not answer.strip())
    unfinished |= bool(reasoning) and any(text.rfind(a) > text.rfind(b) for a, b in form.reasoning.items())
    unreadable = unfinished or bool(form.call_mark and form.call_mark in answer)
    return reply._replace(
        text=answer, calls=() if unreadable else calls, reasoning=reasoning, unreadable=unreadable
    )


def _only_closes(text: str, opening: str, closing: str) -> bool:
    """As a log has it, where the template opened the reasoning."""
    return closing.startswith("</") and closing in text and opening not in text
