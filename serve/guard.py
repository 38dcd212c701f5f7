"""What a request passes before its route: the API key, the body's size and syntax, and the queue's length."""

import codecs
import hashlib
import hmac
from collections.abc import Collection

from pydantic_core import from_json
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from maskllm.config.serve import API_KEY_VARIABLE, DeploymentOptions
from serve.errors import ApiError
from serve.metrics import Metrics

OPEN_PATHS = ("/", "/health")
_HUNG_UP = 499  # nginx's code for a client that left


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()  # of equal length, so that timing tells nothing of the key's


def _check_syntax(body: bytes) -> None:
    try:
        parsed = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        if "hex escape" in str(error) or "unicode code point" in str(error):
            raise ApiError(
                f"The body has a lone surrogate or bytes that are not UTF-8 ({error}). Send valid Unicode."
            ) from error
        raise ApiError(f"The body is not valid JSON in UTF-8: {error}.") from error
    if not isinstance(parsed, dict):
        raise ApiError("The body must be a JSON object.")


class Guard:
    def __init__(
        self, app: ASGIApp, options: DeploymentOptions, key: str, metrics: Metrics, routes: Collection[str]
    ) -> None:
        self._app, self._options, self._metrics, self._routes = app, options, metrics, routes
        self._key = _digest(key.encode()) if key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        path, status = scope["path"].removeprefix(scope.get("root_path", "")), _HUNG_UP

        async def send_counted(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            if path not in OPEN_PATHS:
                self._check_key(Headers(scope=scope))
            if scope["method"] in ("POST", "PUT") and path in self._routes:
                await self._admit(scope, receive, send_counted)
            else:
                await self._app(scope, receive, send_counted)
        except ApiError as error:
            await error.response(path)(scope, receive, send_counted)
        except ClientDisconnect:
            pass
        except Exception:
            status = 500
            raise
        finally:
            self._metrics.requests.labels(path if path in self._routes else "other", status).inc()

    def _check_key(self, headers: Headers) -> None:
        if self._key is None:
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(_digest(key.strip().encode("latin-1")), self._key)
        if not matches or scheme.lower() != "bearer":
            raise ApiError(f"Send the server's {API_KEY_VARIABLE} as `Authorization: Bearer KEY`.", 401)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body is read first, so that a slow upload holds no place in the queue.
        body = (await self._read(Request(scope, receive))).removeprefix(codecs.BOM_UTF8)
        if self._metrics.held >= self._options.max_running + self._options.max_queue:
            raise ApiError("The server's queue is full (--max-queue). Try again shortly.", 429)
        _check_syntax(body)
        MutableHeaders(scope=scope)["content-type"] = "application/json"  # `curl -d` sends another
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        with self._metrics.admit() as meter:
            scope.setdefault("state", {})["meter"] = meter
            await self._app(scope, replay, send)

    async def _read(self, request: Request) -> bytes:
        limit = self._options.max_body_bytes
        too_large = ApiError(f"The body is over {limit} bytes (--max-body-bytes). Split the request.", 413)
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        body = bytearray()
        async for part in request.stream():
            body += part
            if len(body) > limit:
                raise too_large
        return bytes(body)
