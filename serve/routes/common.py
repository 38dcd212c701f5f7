"""What the routes share: strict request bodies, access to the model, and streamed replies."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from pydantic import BaseModel, ConfigDict, ValidationError, WrapValidator, model_validator
from starlette.types import Receive, Scope, Send

from serve.errors import ApiError
from serve.generation import Call

Json = dict[str, Any]


class Body(BaseModel):
    """Unknown fields and near-miss types are refused, so that nothing is ignored or guessed."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, given: object) -> object:
        return {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given


def must_be(description: str) -> WrapValidator:
    """One message for a union, in place of one for each of its members."""

    def validate(value: object, handler: Any) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {description}") from None

    return WrapValidator(validate)


async def _call(request: Request) -> Call:
    return Call(request.app.state.model, request.state.meter)


CurrentCall = Annotated[Call, Depends(_call)]


class EventStream(Response):
    """Server-sent events. Headers wait for the first, so that an early failure still gets its own status."""

    def __init__(self, events: AsyncGenerator[Json]) -> None:
        self._events = events
        self.status_code, self.background = 200, None
        self.init_headers({"content-type": "text/event-stream", "cache-control": "no-cache"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(data: str, more: bool = True) -> None:
            await send(
                {"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": more}
            )

        # Ray cancels this when the client hangs up, and closing the events frees the engine.
        async with aclosing(self._events) as events:
            first = await anext(events)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            try:
                await write(json.dumps(first, allow_nan=False))
                async for event in events:
                    await write(json.dumps(event, allow_nan=False))
            except ApiError as error:
                await write(json.dumps(error.body()))
            await write("[DONE]", more=False)
