"""Replies from any OpenAI-compatible server, through the official client."""

import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

from maskllm.config.serve import API_KEY_VARIABLE
from maskllm.errors import UserError
from maskllm.inference.reading import read_text
from maskllm.inference.replies import GREEDY, Decoding, Prompt, Reply, ToolCall
from maskllm.inference.response_template import PARSE_ERRORS
from maskllm.io.progress import progress_bar

AT_ONCE = 32  # requests; the server may have its own users too
_TURN_FIELDS = ("role", "content", "name", "tool_call_id")


def is_server(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


class OverHttp:
    name = "http"

    def __init__(self, url: str, key_variable: str = API_KEY_VARIABLE) -> None:
        """A server with several models is told which as URL#MODEL. It is sent only one key."""
        import openai

        url, _, named = url.partition("#")
        if not (url := url.rstrip("/")).endswith("/v1"):
            raise UserError(f"The address of a server ends in /v1, and {url} does not. Add it.")
        if urlsplit(url).hostname == "api.openai.com":
            key_variable = "OPENAI_API_KEY"
        self._client: Any = openai.OpenAI(base_url=url, api_key=os.environ.get(key_variable) or "none")
        self._errors = (openai.OpenAIError, AttributeError, IndexError, *PARSE_ERRORS)
        self.model, self._chats = named, True
        try:
            served = [] if self.model else list(self._client.models.list())
        except self._errors as error:
            raise UserError(
                f"{url} does not list its models: {_cause(error)}. Check the address, and the key in "
                f"{key_variable}."
            ) from error
        if not self.model:
            if len(served) != 1:
                names = ", ".join(each.id for each in served[:10])
                raise UserError(f"{url} serves {len(served)} models ({names}). Name one, as in {url}#MODEL.")
            self.model, self._chats = served[0].id, getattr(served[0], "chat", True)

    def __call__(self, prompts: Sequence[Prompt], limit: int, how: Decoding = GREEDY) -> list[Reply]:
        settings = {"model": self.model, "max_tokens": limit, "temperature": how.temperature}
        pool = ThreadPoolExecutor(AT_ONCE)
        try:
            replies = pool.map(lambda prompt: self._ask(prompt, settings), prompts)
            shape: dict[str, Any] = {"desc": "Asking", "unit": "reply", "disable": not how.progress}
            return list(progress_bar(replies, total=len(prompts), **shape))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        self._client.close()

    def _ask(self, prompt: Prompt, settings: dict[str, Any]) -> Reply:
        try:
            answer = self._request(prompt, settings)
            choice = answer.choices[0]
            if choice.finish_reason in ("abort", "error", "content_filter"):
                return Reply([], "", False, error=f"the server ended the reply with {choice.finish_reason}")
            reply = _read(choice, prompt)
            return reply._replace(counted=getattr(answer.usage, "completion_tokens", None) or 0)
        except self._errors as error:  # an answer of the wrong shape among them
            return Reply([], "", False, error=_cause(error))

    def _request(self, prompt: Prompt, settings: dict[str, Any]) -> Any:
        import openai

        if not isinstance(prompt.content, str):
            return self._chat(prompt, prompt.content, settings)
        if prompt.has_end and self._chats:
            try:
                return self._chat(prompt, [{"role": "user", "content": prompt.content}], settings)
            except openai.BadRequestError as error:
                if "chat template" not in _cause(error):  # else it serves a base model
                    raise
        return self._client.completions.create(prompt=prompt.content, **settings)

    def _chat(self, prompt: Prompt, turns: list[dict[str, Any]], settings: dict[str, Any]) -> Any:
        given = {"tools": prompt.tools, "chat_template_kwargs": prompt.template_options}
        extra = {name: value for name, value in given.items() if value}
        return self._client.chat.completions.create(
            messages=list(map(_sent, turns)), extra_body=extra, **settings
        )


def _sent(turn: dict[str, Any]) -> dict[str, Any]:
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in turn.get("tool_calls", ())
    ]
    return {name: turn[name] for name in _TURN_FIELDS if name in turn} | (
        {"tool_calls": calls} if calls else {}
    )


def _read(choice: Any, prompt: Prompt) -> Reply:
    """A server that has no parser for its model leaves reasoning and calls in the text."""
    stopped = choice.finish_reason != "length"
    if not (message := getattr(choice, "message", None)):
        return read_text(choice.text, stopped) if prompt.has_end else Reply([], choice.text, stopped)
    reply = read_text(message.content or "", stopped, prompt.tools)
    thought = getattr(message, "reasoning", None) or getattr(message, "reasoning_content", None)
    reply = reply._replace(reasoning=thought or reply.reasoning)
    try:
        given = [call.function for call in message.tool_calls or ()]
        calls = tuple(ToolCall(each.name, {**json.loads(each.arguments or "{}")}) for each in given)
    except PARSE_ERRORS:
        return reply._replace(unreadable=True)
    if not stopped if calls else thought and not reply.text.strip() and not reply.calls:
        return reply._replace(unreadable=True)
    return reply._replace(calls=calls or reply.calls)


def _cause(error: Exception) -> str:
    text = f"{error}. {getattr(error, 'body', None) or ''}".strip()
    return " ".join(text.split())[:300].rstrip(".") or type(error).__name__
