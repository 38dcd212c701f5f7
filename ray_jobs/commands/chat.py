"""`maskllm chat`: hold a conversation with a served model, or have it continue each line of stdin."""

import json
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx

from maskllm.config import Config
from maskllm.config.serve import API_KEY_VARIABLE
from maskllm.errors import UserError
from ray_jobs.commands import Result

_RAW_TOKENS = 64
_NEW_CHAT = "/new"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not steer the terminal


class PromptRefused(UserError):
    """The server refused one prompt, and may take the next."""


def main(config: Config) -> Result:
    interactive, texts, refused = sys.stdin.isatty(), [], False
    with _client(config.url) as client:
        chats, history = not config.raw and _has_chat_template(client), list[dict[str, str]]()
        if interactive:
            hint = f"a message, or {_NEW_CHAT} to start over" if chats else "a text for the model to continue"
            _show(f"Type {hint}. Ctrl-D ends.\n")
        for line in _lines(interactive):
            try:
                if not chats:
                    texts.append(_complete(client, line, config.new_tokens or _RAW_TOKENS))
                    _show(f"{texts[-1]}\n" * interactive)
                elif line.strip() == _NEW_CHAT:
                    history = []
                else:
                    asked = [*history, {"role": "user", "content": line}]
                    texts.append(_answer(client, asked, config.new_tokens, interactive))
                    history = [*asked, {"role": "assistant", "content": texts[-1]}]
            except PromptRefused as error:
                refused = True
                _show(f"error: {error}\n")
    # At a terminal the replies were shown as they came. From a pipe, they are the result.
    result = "" if interactive else _CONTROL.sub("", "\n".join(texts))
    return Result({"text": texts}, result, exit_code=int(refused and not interactive))


def _show(text: str) -> None:
    print(_CONTROL.sub("", text), end="", file=sys.stderr, flush=True)


def _lines(interactive: bool) -> Iterator[str]:
    while True:
        _show("> " * interactive)
        if not (line := sys.stdin.readline()):
            return
        if (text := line.rstrip("\r\n").removeprefix("\ufeff")).strip():
            yield text


def _client(address: str) -> httpx.Client:
    base = (address if "://" in address else f"http://{address}").rstrip("/")
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    headers = {b"Authorization": f"Bearer {key}".encode()} if key else {}
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(base.removesuffix("/v1").removesuffix("/api"))
        if url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 65536:
            return httpx.Client(base_url=url, headers=headers, timeout=httpx.Timeout(600, connect=10))
    raise UserError(f"{address} is not a server's address. Give one such as http://127.0.0.1:8000.")


@contextmanager
def _request(
    client: httpx.Client, method: str, path: str, body: object = None, allow: tuple[int, ...] = ()
) -> Iterator[httpx.Response]:
    try:
        with client.stream(method, path, json=body) as response:
            if response.status_code == 401:
                raise UserError(f"The server needs an API key. Set {API_KEY_VARIABLE} to it.")
            if response.is_error and response.status_code not in allow:
                reply = json.loads(response.read())
                with suppress(KeyError, TypeError):  # Megatron's errors are bare strings
                    reply = reply["error"]["message"]
                raise PromptRefused(f"{response.status_code}: {reply}")
            yield response
    except UnicodeEncodeError as error:
        raise PromptRefused("The prompt is not valid UTF-8.") from error
    except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"No reply from {client.base_url} ({error}). Is `maskllm serve` running?") from error


def _has_chat_template(client: httpx.Client) -> bool:
    with _request(client, "GET", "/v1/models", allow=(404,)) as response:  # Megatron's server has no list
        return response.is_success and bool(json.loads(response.read())["data"][0].get("chat"))


def _complete(client: httpx.Client, prompt: str, new_tokens: int) -> str:
    """The prompt with its continuation."""
    with _request(client, "PUT", "/api", {"prompts": [prompt], "tokens_to_generate": new_tokens}) as response:
        return str(json.loads(response.read())["text"][0])


def _answer(client: httpx.Client, messages: list[dict[str, str]], limit: int | None, echo: bool) -> str:
    """The model's next message. With `echo` it is shown as it comes, and Ctrl-C only cuts it short."""
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    body = {"messages": messages, "max_tokens": limit, **streaming}
    text, tokens, began = "", 0, time.monotonic()
    try:
        with _request(client, "POST", "/v1/chat/completions", body) as response:
            for line in response.iter_lines():
                event = json.loads(line.removeprefix("data: ")) if line.startswith("data: {") else {}
                if "error" in event:
                    raise PromptRefused(event["error"]["message"])
                for choice in event.get("choices", ()):
                    text += (piece := choice["delta"].get("content") or "")
                    _show(piece * echo)
                tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
    except KeyboardInterrupt:
        if not echo:
            raise
        _show("\n[stopped]\n")
        return text
    if not tokens:  # the count is the last event
        raise PromptRefused("The reply was cut short.")
    _show("\n" * echo + f"[{tokens} tokens, {tokens / (time.monotonic() - began):.1f} tokens/s]\n")
    return text
