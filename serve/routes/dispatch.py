"""Who answers a request: vLLM's handler, or our own route, which works on any engine."""

from collections.abc import Awaitable, Callable
from typing import Any, cast

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute

from serve.errors import ApiError

FROM_VLLM = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/tokenize", "/detokenize")
Handle = Callable[[Request], Awaitable[Response]]


class _GuardedRequest(Request):
    """The guard has read and parsed the body, so FastAPI need not do it again."""

    async def body(self) -> Any:
        return self.state.body

    async def json(self) -> Any:
        return self.state.json


class GuardedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Any]:
        ours = super().get_route_handler()

        async def handle(request: Request) -> Response:
            request, vllm = _GuardedRequest(request.scope, request.receive), request.app.state.vllm
            if vllm is None or self.path not in FROM_VLLM:
                return await ours(request)
            fields = await request.json()
            if self.path == "/v1/completions" and fields.get("echo") and fields.get("logprobs") is not None:
                try:  # ours can score a prompt that fills the context, and its offsets fit the text
                    return await ours(request)
                except RequestValidationError:
                    pass
            try:
                return cast(Response, await vllm.answer(self.path, request))
            except ApiError as refusal:
                if refusal.status != 400 or request.state.meter.started or "completions" not in self.path:
                    raise
                return await _second_opinion(ours, request, refusal)

        return handle


async def _second_opinion(ours: Handle, request: Request, refusal: ApiError) -> Response:
    """Our route takes a few requests that vLLM refuses, and its refusals name the flag to change."""
    try:
        return await ours(request)
    except RequestValidationError as error:
        if any(problem["type"] == "extra_forbidden" for problem in error.errors()):
            raise refusal from None  # it has fields that only vLLM knows
        raise
