"""What the routes share: strict request bodies, access to the model, and streamed replies."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any, Self, TypeVar, cast

from fastapi import Depends, Request, Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError, WrapValidator, model_validator
from starlette.types import Receive, Scope, Send

from serve.errors import ApiError
from serve.generation import Call

T = TypeVar("T")
Json = dict[str, Any]
DONE = "data: [DONE]\n\n"
Items = Annotated[list[T], Field(fail_fast=True)]  # a million bad items make one error


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


class Body(BaseModel):
    """Unknown fields and near-miss types are refused, so that nothing is ignored or guessed."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, given: object) -> object:
        return without_nulls(given) if isinstance(given, dict) else given


def must_be(description: str) -> WrapValidator:
    """One message for a union, in place of one for each of its members."""

    def validate(value: object, handler: Any) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {description}") from None

    return WrapValidator(validate)


async def _call(request: Request) -> Call:
    return cast(Call, request.state.call)


CurrentCall = Annotated[Call, Depends(_call)]


def event(data: Json) -> str:
    return f"data: {json.dumps(data, allow_nan=False)}\n\n"


class EventStream(Response):
    """Server-sent events."""

    def __init__(self, first: str, rest: AsyncGenerator[str]) -> None:
        self._first, self._rest = first, rest
        self.status_code, self.background = 200, None
        self.init_headers({"content-type": "text/event-stream", "cache-control": "no-cache"})

    @classmethod
    async def begin(cls, events: AsyncGenerator[str]) -> Self:
        """Waits for the first event, so that an early failure still gets its own status."""
        return cls(await anext(events), events)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        # Ray cancels this when the client hangs up, and closing the events frees the engine.
        async with aclosing(self._rest) as events:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            try:
                await write(self._first)
                async for text in events:
                    await write(text)
            except ApiError as error:
                await write(event(error.body()) + DONE)
            await write("", more=False)
