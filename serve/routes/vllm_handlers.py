"""On the vLLM engine, vLLM's own handlers answer OpenAI's routes, inside our limits and error shape."""

import asyncio
import copy
import json
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from functools import partial
from typing import Any, cast

from fastapi import Request, Response
from pydantic import BaseModel, ValidationError
from starlette.datastructures import State
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest, ResponsesResponse
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.entrypoints.serve.tokenize.protocol import (
    DetokenizeRequest,
    TokenizeChatRequest,
    TokenizeCompletionRequest,
)

from serve.engines.vllm_engine import VllmEngine
from serve.errors import ApiError, unsupported
from serve.model import LARGE_JOB, ServedModel
from serve.routes.common import EventStream, Json, without_nulls
from serve.routes.openai import WithoutEffect
from serve.routes.vllm_client import MeteredClient

# By path: the request's class, the handler's name in vLLM's state, and its method.
HANDLERS = {
    "/v1/completions": (CompletionRequest, "openai_serving_completion", "create_completion"),
    "/v1/chat/completions": (ChatCompletionRequest, "openai_serving_chat", "create_chat_completion"),
    "/v1/responses": (ResponsesRequest, "openai_serving_responses", "create_responses"),
    "/tokenize": (TokenizeCompletionRequest, "serving_tokenization", "create_tokenize"),
    "/detokenize": (DetokenizeRequest, "serving_tokenization", "create_detokenize"),
}


async def vllm_handlers(model: ServedModel) -> Json:
    engine, state, parser = cast(VllmEngine, model.engine), State(), model.options.tool_parser
    vars(engine.arguments).update(tool_call_parser=parser, enable_auto_tool_choice=bool(parser))
    vars(engine.arguments).update(fingerprint_mode="custom", fingerprint_value=model.weights)
    await init_app_state(engine.llm, state, engine.arguments, ("generate",))
    answer = _Handlers(engine.llm, state).answer
    return {path: partial(answer, path) for path in HANDLERS}


class _Handlers:
    def __init__(self, llm: Any, state: State) -> None:
        self._llm, self._state, self._large_turn = llm, state, asyncio.Lock()

    async def answer(self, path: str, request: Request) -> Response:
        call, size = request.state.call, len(await request.body())
        fields, (kind, name, method) = without_nulls(await request.json()), HANDLERS[path]
        if path == "/tokenize" and "messages" in fields:
            kind = TokenizeChatRequest
        with ExitStack() as reading:
            if size > LARGE_JOB:  # vLLM has two threads to tokenise in, so one stays free for short prompts
                await self._large_turn.acquire()
                reading.callback(self._large_turn.release)
            handler = copy.copy(getattr(self._state, name))
            handler.engine_client = client = MeteredClient(self._llm, call, fields, reading)
            try:
                body = await call.model.in_thread(size, lambda: _parsed(kind, fields))
                call.model.check_limits("prompt", texts=_count_texts(body))
                result = await getattr(handler, method)(body, request)
            except ApiError:
                raise
            except Exception as error:
                result = create_error_response(error)
        if (task := asyncio.current_task()) and task.cancelling():  # vLLM turns a hang-up into an error reply
            raise asyncio.CancelledError
        if isinstance(result, AsyncGenerator):
            return await EventStream.begin(_events(result, client, call.model.weights))
        if failure := getattr(result, "error", None):
            raise client.refusal(failure.model_dump())
        _name_weights(result, call.model.weights)
        text = await call.model.in_thread(client.tokens, lambda: result.model_dump_json(by_alias=True))
        return Response(text, media_type="application/json")


def _parsed(kind: Any, fields: Json) -> Any:
    try:
        body = kind.model_validate(fields)
    except ValidationError as error:
        problem = error.errors(include_url=False, include_input=False)[0]
        param = str(problem["loc"][0]) if problem["loc"] else None
        raise ApiError(f"`{param or 'The body'}`: {problem['msg']}.", param=param) from error
    # vLLM would ignore these, though a misspelt or retired field is meant to change the reply.
    for name in sorted(body.model_extra.keys() - {*WithoutEffect.model_fields, "stream_options"}):
        raise unsupported(name)
    return body


def _count_texts(body: Any) -> int:
    prompt = getattr(body, "prompt", None)
    several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return (len(prompt or ()) if several else 1) * (getattr(body, "n", None) or 1)


def _name_weights(reply: Any, weights: str) -> None:
    if isinstance(reply, ResponsesResponse):  # vLLM names them in its other replies
        cast(Any, reply).system_fingerprint = weights


async def _events(stream: AsyncGenerator[Any], client: MeteredClient, weights: str) -> AsyncGenerator[str]:
    try:
        async with aclosing(stream):
            async for event in stream:
                if isinstance(event, BaseModel):  # /v1/responses names its events
                    _name_weights(getattr(event, "response", None), weights)
                    yield f"event: {vars(event)['type']}\ndata: {event.model_dump_json(by_alias=True)}\n\n"
                elif event.startswith('data: {"error"'):
                    raise client.refusal(json.loads(event.removeprefix("data:"))["error"])
                else:
                    yield event
    except ApiError:
        raise
    except Exception as error:  # vLLM would cut the stream off without a word
        raise client.refusal(create_error_response(error).error.model_dump()) from error
