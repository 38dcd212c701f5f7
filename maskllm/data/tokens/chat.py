"""Rendering a chat with any model's template, and finding each of its turns in the result.

A template may drop, move or rewrite a turn. So the chat is also rendered with a unique marker in each of its
fields: a missing marker shows what was dropped, and the others show where each turn is.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from os.path import commonprefix
from typing import Any, NamedTuple, TypeVar

from maskllm.data.text.chats import REASONINGS, Json
from maskllm.data.text.documents import Broken, Document, valid_text
from maskllm.data.text.fields import is_scored

_MARKER = re.compile(r"0Zq(\d+)x(\d+)qZ0")  # letters and digits, which no template escapes
_ANY_WORD = "0ZqqZ0"
_HALF_MARK = re.compile(r"[<\[][^\s<>\[\]]*\Z")
_NO_THOUGHT = re.compile(r"\A(\s|</?think>)*")
_REASONING = "the reasoning of a turn"
_TRAILING = re.compile(r"(\s|</?\w+>)*$")  # templates trim spaces, and look for tags such as </think>
# Arguments of `apply_chat_template` itself, which a record must not set.
_RESERVED = {"chat_template", "continue_final_message", "return_assistant_tokens_mask"}
_KNOWN = {"role", "content", "name", "id", "tool_calls", "tool_call_id", "weight", *REASONINGS}

T = TypeVar("T")
Form = Callable[[Json], Json]
Render = Callable[[list[Json], bool], str]


class Answer(NamedTuple):
    start: int
    stop: int
    rewritten: bool  # the template ends this turn differently when it is the last


class RenderedChat(NamedTuple):
    text: str
    answers: list[Answer]  # each with the token that ends its turn
    notes: list[str]


def render_chat(tokenizer: Any, chat: Document) -> RenderedChat:
    """Most templates take the chat as it is. Some need a call's arguments as text, or content as parts."""
    return _with_reasoning(tokenizer, chat, _in_any_form(partial(_render, tokenizer, chat)))


def before_mark(text: str, place: int) -> int:
    """`place`, or the start of a tag that it lies in. An invitation and an answer can begin alike."""
    return len(_HALF_MARK.sub("", text[:place]))


def _with_reasoning(tokenizer: Any, chat: Document, rendered: RenderedChat) -> RenderedChat:
    """A template like DeepSeek-R1's cuts the reasoning even from the last answer. This puts it back."""
    *turns, last = chat.messages or []
    tagged = last["content"].rpartition("</think>")[0].replace("<think>", "")
    thought, (*earlier, answer) = (last.get("reasoning") or tagged).strip(), rendered.answers
    if not (turns and is_scored(last) and thought and "</think>" in str(tokenizer.chat_template)):
        return rendered
    prompt = render_prompt(tokenizer, turns, chat.tools, chat.template_options)
    start = before_mark(rendered.text, answer.start)
    is_off = prompt.rstrip().endswith("</think>")
    if is_off or thought in rendered.text[start:] or not prompt.startswith(rendered.text[:start]):
        return rendered
    opening = "" if prompt.rstrip().endswith("<think>") else "<think>\n"
    words = _NO_THOUGHT.sub("", rendered.text[start : answer.stop])
    text = f"{prompt}{opening}{thought}\n</think>\n\n{words}"
    notes = [
        note for note in rendered.notes if _REASONING not in note or any("reasoning" in x for x in turns)
    ]
    answers = [*earlier, Answer(len(prompt), len(text), answer.rewritten)]
    return RenderedChat(text + rendered.text[answer.stop :], answers, notes)


def render_prompt(
    tokenizer: Any, messages: list[Json], tools: list[Any] | None = None, options: Json | None = None
) -> str:
    """The chat with the invitation to answer it."""

    def render(form: Form) -> str:
        text = _applied(tokenizer, options or {}, form, messages, True, tools)
        last = messages[-1]
        if (
            last["role"] == "user"
            and (word := re.search("[A-Za-z]+", last["content"]))
            and word[0] not in text
        ):
            marked = [*messages[:-1], last | {"content": _ANY_WORD}]
            if _ANY_WORD not in _applied(tokenizer, options or {}, form, marked, True, tools):
                raise Broken("the model's chat template leaves out the user's words")
        return text

    return _in_any_form(render)


def _in_any_form(render: Callable[[Form], T]) -> T:
    faults = []
    for form in (dict, _arguments_as_text, _content_as_parts):
        try:
            return render(form)
        except Broken as error:
            faults.append(error)
    raise faults[0]


def _applied(
    tokenizer: Any, options: Json, form: Form, messages: list[Json], invite: bool, tools: list[Any] | None
) -> str:
    if reserved := _RESERVED & options.keys():
        raise Broken(f"chat_template_kwargs may not set {min(reserved)}")
    try:
        settings = options | {"tools": tools, "tokenize": False, "add_generation_prompt": invite}
        return str(tokenizer.apply_chat_template([form(message) for message in messages], **settings))
    except Exception as error:  # a template can raise anything
        raise Broken(f"the model's chat template refuses this chat ({error})") from error


def _arguments_as_text(message: Json) -> Json:
    dump = partial(json.dumps, ensure_ascii=False)
    return _with_calls(message, lambda function: {"arguments": dump(function["arguments"])})


def _content_as_parts(message: Json) -> Json:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _with_calls(message: Json, change: Callable[[Json], Json]) -> Json:
    calls = [c | {"function": c["function"] | change(c["function"])} for c in message.get("tool_calls", [])]
    return message | {"tool_calls": calls} if calls else message


def _render(tokenizer: Any, chat: Document, form: Form) -> RenderedChat:
    assert chat.messages is not None

    def render(messages: list[Json], invite: bool, tools: Any = chat.tools) -> str:
        return _applied(tokenizer, chat.template_options or {}, form, messages, invite, tools)

    text = valid_text(render(chat.messages, False))
    fields: list[str] = []
    marked = [_marked(message, turn, fields) for turn, message in enumerate(chat.messages)]
    marked_text = render(marked, False)
    kept = {int(match[2]) for match in _MARKER.finditer(marked_text)}
    notes = [f"the chat template drops {field}" for number, field in enumerate(fields) if number not in kept]
    others = {name for message in chat.messages for name in message if message[name]} - _KNOWN
    template = str(tokenizer.chat_template)
    notes += [
        f"the field {name[:40]!r} of a turn is not used" for name in sorted(others) if name not in template
    ]
    if chat.tools and not _shows_tools(render, chat.messages, text):
        notes.append("the chat template drops the list of tools")
    if _MARKER.sub("", marked_text) != text:  # the markers changed what the template does
        marked, marked_text = chat.messages, text
    answers = list(_answers(render, marked, marked_text))
    texts = {number for number, field in enumerate(fields) if field.startswith("the text")}
    if not answers or (texts and not texts & kept):
        raise Broken("the model's chat template leaves out every answer of this chat")
    if len(answers) < sum(map(is_scored, marked)):
        notes.append("an assistant turn is not found in what the chat template wrote, and is not scored")
    return RenderedChat(text, answers, notes)


def _shows_tools(render: Any, messages: list[Json], text: str) -> bool:
    try:
        return bool(render(messages, False, None) != text)
    except Broken:
        return True


def _marked(message: Json, turn: int, fields: list[str]) -> Json:
    """The message with a marker near the end of each field. `fields` gains their names."""

    def mark(text: str, field: str) -> str:
        trailing = _TRAILING.search(text, max(0, len(text) - 200))
        if not trailing or not trailing.start():
            return text
        fields.append(field)
        return f"{text[: trailing.start()]}0Zq{turn}x{len(fields) - 1}qZ0{trailing[0]}"

    marked = message | {"content": mark(message["content"], f"the text of {message['role'][:40]!r} turns")}
    if reasoning := message.get("reasoning"):
        marked |= dict.fromkeys(REASONINGS, mark(reasoning, _REASONING))
    if isinstance(name := message.get("name"), str) and message["role"] != "tool":
        marked["name"] = mark(name, "the names of speakers")
    return _with_calls(marked, lambda function: {"name": mark(function["name"], "tool calls")})


def _answers(render: Render, messages: list[Json], text: str) -> Iterator[Answer]:
    """An answer starts where the chat before it, with the invitation to answer, ends. It ends likewise."""
    matches = list(_MARKER.finditer(text))
    places = {match[0]: match.end() for match in reversed(matches)}
    starts, removed = [match.start() for match in matches], [0]
    for match in matches:
        removed.append(removed[-1] + len(match[0]))
    shown = {int(match[1]) for match in matches}

    def end_of(part: str) -> tuple[int, bool]:
        """Where a rendering of fewer turns ends in `text`, going from its last marker, and if it differs."""
        shared = [match for match in _MARKER.finditer(part) if match[0] in places]
        last = max(shared, key=lambda match: (int(match[1]), places[match[0]]), default=None)
        place, tail = (places[last[0]], part[last.end() :]) if last else (0, part)
        agreed = len(commonprefix([tail, text[place : place + len(tail)]]))  # noqa: RUF071 (not paths)
        return place + agreed - removed[bisect_left(starts, place + agreed)], agreed < len(tail)

    def window(stop: int) -> list[Json]:
        """From the last question on, which keeps the cost of a long chat linear."""
        opening = messages[:1] if question and messages[0]["role"] == "system" else []
        return opening + messages[question:stop]

    question = 0
    for turn, message in enumerate(messages):
        if message["role"] == "user" and turn in shown:
            question = turn
        if not is_scored(message) or (matches and turn not in shown and message["content"].strip()):
            continue
        whole = turn == len(messages) - 1
        stop, rewritten = end_of((text if whole else render(window(turn + 1), False)).rstrip())
        if any(earlier["role"] != "system" for earlier in messages[question:turn]):
            start = end_of(render(window(turn), True))[0]
        else:  # the assistant speaks first, and few templates can invite that
            words = _MARKER.sub("", message["content"]).strip()
            start = _MARKER.sub("", text).rfind(words, 0, stop) if words else -1
        if 0 <= start < stop:
            yield Answer(start, stop, rewritten)
