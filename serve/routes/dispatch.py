"""Who answers a request: vLLM's handler if it has one for the path, and otherwise our own route."""

from collections.abc import Callable
from typing import Any

from fastapi import Request
from fastapi.routing import APIRoute


class _GuardedRequest(Request):
    """The guard has read and parsed the body, so FastAPI need not do it again."""

    async def body(self) -> Any:
        return self.state.body

    async def json(self) -> Any:
        return self.state.json


class GuardedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Any]:
        ours = super().get_route_handler()

        async def handle(request: Request) -> Any:
            answer = request.app.state.handlers.get(self.path, ours)
            return await answer(_GuardedRequest(request.scope, request.receive))

        return handle
