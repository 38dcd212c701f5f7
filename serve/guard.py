"""What a request passes before its route: the API key, the body's size and syntax, and the queue's length."""

import asyncio
import codecs
from collections.abc import Collection
from typing import Any

from pydantic_core import from_json
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve.access import key_digest, key_refusal, stranger_refusal
from serve.errors import ApiError, queue_full
from serve.generation import Call
from serve.metrics import Metrics
from serve.model import ServedModel

_HUNG_UP = 499  # nginx's code for a client that left


def _parse(body: bytes) -> dict[str, Any]:
    try:
        parsed = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        unicode = "hex escape" in str(error) or "unicode code point" in str(error)
        fault = "has a lone surrogate or bytes that are not UTF-8" if unicode else "is not valid JSON"
        raise ApiError(f"The body {fault}: {error}.") from error
    if not isinstance(parsed, dict):
        raise ApiError("The body must be a JSON object.")
    return parsed


class Guard:
    def __init__(
        self, app: ASGIApp, model: ServedModel, key: str, metrics: Metrics, routes: Collection[str]
    ) -> None:
        self._app, self._model, self._metrics, self._routes = app, model, metrics, routes
        self._key = key_digest(key)
        self._places = asyncio.Semaphore(model.engine.max_running + model.options.max_queue)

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
            if refusal := key_refusal(scope, path, self._key):
                raise refusal
            if not self._key and (refusal := stranger_refusal(scope, path, self._model.options.allow_no_key)):
                raise refusal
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

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body is read first, so that a slow upload holds no place in the queue.
        body = await self._read(Request(scope, receive))
        if self._places.locked():
            raise queue_full()
        MutableHeaders(scope=scope)["content-type"] = "application/json"  # `curl -d` sends another
        async with self._places:
            with self._metrics.measure() as meter:
                self._model.check_name((fields := _parse(body)).get("model") or None)
                scope.setdefault("state", {}).update(body=body, json=fields, call=Call(self._model, meter))
                await self._app(scope, receive, send)

    async def _read(self, request: Request) -> bytes:
        limit = self._model.options.max_body_bytes
        too_large = ApiError(f"The body is over {limit} bytes (--max-body-bytes). Split the request.", 413)
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        body = bytearray()
        async for part in request.stream():
            body += part
            if len(body) > limit:
                raise too_large
        return bytes(body)
