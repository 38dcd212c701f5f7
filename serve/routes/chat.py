"""POST /v1/chat/completions"""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Literal, Self

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from jinja2 import TemplateError
from pydantic import Field, model_validator

from serve.engines.base import Token
from serve.errors import ApiError
from serve.generation import Call, Chunk
from serve.model import ServedModel
from serve.routes.common import Body, CurrentCall, EventStream, Json, must_be
from serve.routes.openai import MAX_LOGPROBS, SamplingBody, reply
from serve.text import BROKEN, Vocabulary

router = APIRouter()


class TextPart(Body):
    type: Literal["text"]
    text: str


class FunctionCall(Body):
    name: str
    arguments: str


class ToolCall(Body):
    id: str
    type: Literal["function"]
    function: FunctionCall
    index: int | None = None  # left over where a client joined the call from a stream


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | list[TextPart], must_be("a string or a list of text parts")] = ""
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    def plain(self) -> Json:
        """As chat templates expect it."""
        content = self.content
        return self.model_dump(exclude_none=True) | {
            "role": "system" if self.role == "developer" else self.role,
            "content": content if isinstance(content, str) else "\n".join(part.text for part in content),
        }


class FunctionName(Body):
    name: str


class Function(FunctionName):
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"]
    function: Function


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName


class ChatBody(SamplingBody):
    messages: list[Message] = Field(
        min_length=1, fail_fast=True, examples=[[{"role": "user", "content": "Hello"}]]
    )
    max_tokens: int | None = Field(None, ge=1, description="Default: the rest of the context.")
    max_completion_tokens: int | None = Field(None, ge=1, description="The same as `max_tokens`.")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: list[Tool] | None = Field(None, max_length=128)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedTool | None, must_be("none, auto, required or a function")
    ] = None
    parallel_tool_calls: bool | None = None

    @model_validator(mode="after")
    def _check_chat(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("`max_tokens` and `max_completion_tokens` differ. Send one")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("`top_logprobs` needs `logprobs`")
        if not self.tools and self.tool_choice not in (None, "none", "auto"):
            raise ValueError("`tool_choice` needs `tools`")
        if not any(message.plain()["content"] for message in self.messages):
            raise ValueError("`messages` are all empty. Give one some `content`")
        return self

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(m.tool_calls or m.role == "tool" for m in self.messages)


def _logprobs(vocabulary: Vocabulary, tokens: list[Token]) -> Json:
    def entry(id: int, logprob: float) -> Json:
        label = vocabulary.label(id)
        return {
            "token": label,
            "logprob": logprob,
            "bytes": None if BROKEN in label else list(label.encode()),
        }

    content = [entry(t.id, t.logprob) | {"top_logprobs": [entry(*other) for other in t.top]} for t in tokens]
    return {"content": content}


def _prompt(model: ServedModel, body: ChatBody) -> list[int]:
    if not model.tokenizer.chat_template:
        raise ApiError("This model has no chat template. Use /v1/completions.", param="messages")
    messages = [message.plain() for message in body.messages]
    tools = body.model_dump(include={"tools"}, exclude_none=True).get("tools") or None
    try:
        for tool_call in (call for message in messages for call in message.get("tool_calls", ())):
            tool_call["function"]["arguments"] = json.loads(tool_call["function"]["arguments"] or "{}")
        text = model.tokenizer.apply_chat_template(
            messages, tools, add_generation_prompt=True, tokenize=False
        )
    except (TemplateError, TypeError, ValueError, RecursionError) as error:
        raise ApiError(f"`messages` do not fit the chat template: {error}", param="messages") from error
    ids: list[int] = model.tokenizer.encode(str(text), add_special_tokens=False)  # templates write BOS
    model.check_ids(ids, "messages")
    return ids


async def _reply_with_tools(call: Call, body: ChatBody) -> Response:
    assert call.model.tools
    request = body.model_dump(by_alias=True, exclude_none=True, exclude={"user"})
    request["messages"] = [message.plain() for message in body.messages]
    if not body.tools:
        request = {key: value for key, value in request.items() if key not in ("tools", "tool_choice")}
    if body.stream:
        request["stream_options"] = {"include_usage": True}
    replies = call.model.tools.replies(request)

    async def counted() -> AsyncGenerator[Json]:
        async with aclosing(replies):
            async for item in replies:
                usage = item.get("usage") or {}
                call.meter.count(usage.get("prompt_tokens", 0), usage.get("completion_tokens", 0))
                if item["choices"] or body.wants_usage:
                    yield item

    return EventStream(counted()) if body.stream else JSONResponse([item async for item in counted()][-1])


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatBody, call: CurrentCall) -> Response:
    model = call.model
    body.check(model)
    if body.uses_tools and model.tools is None:
        raise ApiError("`tools` need a server started with --engine vllm and --tool-parser.", param="tools")
    prompt = await asyncio.to_thread(_prompt, model, body)
    room = min(model.context, model.options.max_request_tokens // body.n) - len(prompt)
    max_tokens = body.max_completion_tokens or body.max_tokens or max(1, room)
    model.check_room([prompt], max_tokens, body.n, "messages")
    if body.uses_tools:
        return await _reply_with_tools(call, body.model_copy(update={"max_completion_tokens": max_tokens}))
    begun: set[int] = set()

    def render(index: int, chunk: Chunk) -> Json:
        message = {"content": chunk.text} | ({} if index in begun else {"role": "assistant"})
        begun.add(index)
        logprobs = _logprobs(model.vocabulary, chunk.tokens) if body.logprobs else None
        return {"delta" if body.stream else "message": message, "logprobs": logprobs}

    sampling = body.sampling(model, max_tokens, body.top_logprobs if body.logprobs else None)
    return await reply(
        call, body, [prompt], sampling, "chat.completion.chunk" if body.stream else "chat.completion", render
    )
