"""Middleware for Ray Serve's HTTP servers: each replica's, and the proxy that answers while none is up."""

import asyncio
import os

from ray import serve
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve.access import OPEN_PATHS, api_key, key_digest, key_refusal
from serve.errors import no_replica, queue_full

HAPROXY_EDITS = {"RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH": "serve.haproxy:install"}
HOST_VARIABLE = "MASKLLM_HAPROXY_HOST"  # where it differs from the replicas' host
_DIGEST_VARIABLE = "MASKLLM_API_KEY_SHA256"
_DEPLOYMENT = "Model"  # the class in serve/deployment.py
# Other applications may share the proxy.
_PREFIXES = ("/v1/", "/api", "/tokenize", "/detokenize", "/metrics", "/openapi.json")
_POLL_SECONDS = 0.2


def proxy_environment() -> dict[str, str]:
    """Ray logs these variables, so they hold only a digest of the key."""
    return {
        "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "serve.proxy:middleware",
        _DIGEST_VARIABLE: key_digest(api_key()),
    }


def hides_clients() -> bool:
    """Behind HAProxy as Ray sets it up, every client seems to be on the replica's own machine."""
    behind = os.environ.get("RAY_SERVE_ENABLE_HA_PROXY") == "1"
    return behind and not HAPROXY_EDITS.items() <= os.environ.items()


def _replica_is_up() -> bool:
    applications = serve.status().applications.values()
    ours = [app.deployments[_DEPLOYMENT] for app in applications if _DEPLOYMENT in app.deployments]
    return any(count for one in ours for state, count in one.replica_states.items() if state == "RUNNING")


def _until_no_replica(receive: Receive) -> Receive:
    """Ray holds a request until a replica is up. Telling it that the client has left makes it let go.

    A timeout would not do, because a replica that is merely busy is still healthy.
    """

    async def receive_or_leave() -> Message:
        message = asyncio.ensure_future(receive())
        try:
            while not (await asyncio.wait([message], timeout=_POLL_SECONDS))[0]:
                if not await asyncio.to_thread(_replica_is_up):
                    return {"type": "http.disconnect"}
            return message.result()
        finally:
            message.cancel()

    return receive_or_leave


class ProxyErrors:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._key = os.environ.get(_DIGEST_VARIABLE) or key_digest(api_key())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        # Ray decodes some headers as UTF-8, and answers 500 if it cannot.
        scope["headers"] = [(name, raw.decode(errors="replace").encode()) for name, raw in scope["headers"]]
        path = scope["path"]
        refusal = key_refusal(scope, path, self._key)
        if path.startswith("/-/"):  # Ray's own routes
            await (refusal.response(path) if refusal else self._app)(scope, receive, send)
            return
        if path in OPEN_PATHS or (refusal and path.startswith(_PREFIXES)):
            receive = _until_no_replica(receive)
        answered, status = False, 0

        async def send_if_from_app(message: Message) -> None:
            nonlocal answered, status
            if message["type"] == "http.response.start":
                # The app's own errors are JSON, and Ray's are plain text.
                status, kind = message["status"], Headers(scope=message).get("content-type", "")
                answered = status not in (404, 429, 503) or "json" in kind
            if answered:
                await send(message)

        # When a replica dies under a request, the proxy returns with no reply at all.
        await self._app(scope, receive, send_if_from_app)
        if not answered:
            error = refusal or (queue_full() if status == 429 else no_replica())
            await error.response(path)(scope, receive, send)


def middleware() -> list[Middleware]:
    """Ray calls this in each replica and proxy. It affects every application of the cluster."""
    return [Middleware(ProxyErrors)]
