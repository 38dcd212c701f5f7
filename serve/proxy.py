"""Makes Ray Serve's HTTP proxy speak the API's error shape when it answers for an absent replica."""

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve.errors import ApiError

# Ray calls this in each proxy. It affects every application of the cluster.
PROXY_ENVIRONMENT = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "serve.proxy:middleware"}
_FULL = ("The server's queue is full. Try again shortly.", 429)
_UNAVAILABLE = ("No replica answered: the server is starting, stopping or replacing one. Try again.", 503)


class ProxyErrors:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"].startswith("/-/"):
            await self._app(scope, receive, send)
            return
        answered, status = False, 0

        async def send_if_from_app(message: Message) -> None:
            nonlocal answered, status
            if message["type"] == "http.response.start":
                # The app's own errors are JSON, and the proxy's are plain text.
                status, kind = message["status"], Headers(scope=message).get("content-type", "")
                answered = status not in (404, 429, 503) or "json" in kind
            if answered:
                await send(message)

        # When a replica dies under a request, the proxy returns with no reply at all.
        await self._app(scope, receive, send_if_from_app)
        if not answered:
            error = ApiError(*(_FULL if status == 429 else _UNAVAILABLE))
            await error.response(scope["path"])(scope, receive, send)


def middleware() -> list[Middleware]:
    return [Middleware(ProxyErrors)]
