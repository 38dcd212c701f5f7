"""What OpenAI's completions and chat completions have in common: sampling fields and the reply's envelope."""

import time
import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Annotated, Literal, Self

from fastapi import Response
from fastapi.responses import JSONResponse
from pydantic import Field, StringConstraints, model_validator

from serve.engines.base import MAX_SEED, Sampling
from serve.errors import ApiError
from serve.generation import Call, TextDelta, collect, interleave
from serve.model import ServedModel
from serve.routes.common import DONE, Body, EventStream, Json, event, must_be

MAX_LOGPROBS = 20
ReplyKind = Literal["text_completion", "chat.completion", "chat.completion.chunk"]
_Stop = Annotated[str, StringConstraints(min_length=1, max_length=256)]
_TokenId = Annotated[str, StringConstraints(pattern=r"^[0-9]{1,9}$")]


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool = False  # padding against eavesdroppers, which no client reads


class WithoutEffect(Body):
    """OpenAI's fields for its own billing, storage and routing. They do not change a reply."""

    user: str | None = None
    metadata: dict[str, str] | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    store: bool | None = None


class SamplingBody(WithoutEffect):
    """Where the model's generation config has a value, that is the default."""

    model: str | None = None
    n: int = Field(1, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1, le=2**31 - 1, description="0 or -1 turns it off.")
    seed: int | None = Field(None, ge=-MAX_SEED - 1, le=MAX_SEED)
    stop: Annotated[
        _Stop | Annotated[list[_Stop], Field(max_length=16)],
        must_be("a string or up to 16 strings, each of 1 to 256 characters"),
    ] = Field(default_factory=list)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, gt=0, le=100)
    min_p: float = Field(0.0, ge=0, le=1)
    min_tokens: int = Field(0, ge=0)
    stop_token_ids: list[int] = Field([], max_length=300)
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=300)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    response_format: Annotated[
        dict[Literal["type"], Literal["text"]] | None, must_be("of the type text, except on the vLLM engine")
    ] = None
    stream: bool = False
    stream_options: StreamOptions | None = None

    @model_validator(mode="after")
    def _check_sampling(self) -> Self:
        if self.stream_options and not self.stream:
            raise ValueError("`stream_options` needs `stream`")
        return self

    def check(self, model: ServedModel) -> None:
        model.check_limits("n", texts=self.n)
        model.check_ids(map(int, self.logit_bias), "logit_bias")
        model.check_ids(self.stop_token_ids, "stop_token_ids")

    def sampling(
        self, model: ServedModel, max_tokens: int, logprobs: int | None, score_prompt: bool = False
    ) -> Sampling:
        if self.min_tokens > max_tokens:
            raise ApiError(f"`min_tokens` is over the {max_tokens} of `max_tokens`.", param="min_tokens")
        own = self.model_copy(
            update={k: v for k, v in model.defaults.items() if k not in self.model_fields_set}
        )
        return Sampling(
            max_tokens=max_tokens,
            min_tokens=self.min_tokens,
            stop_ids=frozenset(self.stop_token_ids).union(() if self.ignore_eos else model.end_tokens),
            ignore_eos=self.ignore_eos,
            min_p=own.min_p,
            repetition_penalty=own.repetition_penalty,
            temperature=own.temperature,
            top_p=own.top_p,
            top_k=min(max(own.top_k, 0), model.vocabulary_size),
            presence_penalty=own.presence_penalty,
            frequency_penalty=own.frequency_penalty,
            logit_bias={int(id): bias for id, bias in self.logit_bias.items()},
            logprobs=logprobs,
            score_prompt=score_prompt,
        )


async def reply(
    call: Call,
    body: SamplingBody,
    prompts: list[list[int]],
    sampling: Sampling,
    kind: ReplyKind,
    render: Callable[[int, TextDelta], Json],
) -> Response:
    """Generate `n` choices for each prompt. `render` gives a choice's fields from its index and a chunk."""
    param = "prompt" if kind == "text_completion" else "messages"
    stops = [body.stop] if isinstance(body.stop, str) else body.stop
    if param == "messages" and call.model.end_words and not body.ignore_eos:
        stops = [*stops, call.model.end_words]
    copies = [sampling.seeded(body.seed, copy) for copy in range(body.n)]
    rooms = call.model.rooms(prompts, sampling.max_tokens, body.n, param)
    streams = [
        call.chunks(prompt, replace(copy, max_tokens=room), stops, body.include_stop_str_in_output)
        for prompt, room in zip(prompts, rooms, strict=True)
        for copy in copies
    ]
    head = {
        "id": f"{'cmpl' if kind == 'text_completion' else 'chatcmpl'}-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": call.model.name,
        "system_fingerprint": call.model.weights,
    }

    def choice(index: int, chunk: TextDelta) -> Json:
        ending = {"finish_reason": chunk.finish_reason, "stop_reason": chunk.stop_reason}
        return {"index": index, **render(index, chunk), **ending}

    def usage(generated: int) -> Json:
        read = sum(map(len, prompts))
        return {"prompt_tokens": read, "completion_tokens": generated, "total_tokens": read + generated}

    async def events() -> AsyncGenerator[str]:
        generated = 0
        async with aclosing(interleave(streams)) as chunks:
            async for index, chunk in chunks:
                generated += len(chunk.tokens)
                yield event(head | {"choices": [choice(index, chunk)]})
        if body.stream_options and body.stream_options.include_usage:
            yield event(head | {"choices": [], "usage": usage(generated)})
        yield DONE

    def response(wholes: list[TextDelta]) -> Response:
        choices = [choice(index, whole) for index, whole in enumerate(wholes)]
        return JSONResponse(head | {"choices": choices, "usage": usage(sum(len(w.tokens) for w in wholes))})

    if body.stream:
        return await EventStream.begin(events())
    wholes = await collect(streams)
    # Echoing many long prompts token by token takes seconds.
    size = body.n * sum(map(len, prompts)) + sum(len(whole.tokens) for whole in wholes)
    return await call.model.in_thread(size, lambda: response(wholes))
