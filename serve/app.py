"""The FastAPI app: the routes, behind the guard, with every error in one shape."""

import base64
import hashlib
import re
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException

from maskllm import __version__
from serve.errors import ApiError, engine_down
from serve.guard import Guard
from serve.metrics import Metrics, Scrape
from serve.model import ServedModel
from serve.routes import chat, completions, megatron, perplexity
from serve.routes.common import Json


def _page() -> Response:
    html = (Path(__file__).parent / "page.html").read_text(encoding="utf-8")
    script = re.findall(r"<script>(.*)</script>", html, re.DOTALL)[0]
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src data:; "
        "connect-src 'self'; form-action 'none'; frame-ancestors 'none'"
    )
    return HTMLResponse(html, headers={"Content-Security-Policy": policy})


def _invalid(error: RequestValidationError) -> ApiError:
    problem = error.errors()[0]
    param = ".".join(str(part)[:60] for part in problem["loc"][1:]) or None
    match problem["type"]:
        case "extra_forbidden":
            message = f"`{param}` is not supported. Leave it out."
        case "missing":
            message = f"`{param}` is required."
        case "value_error":
            message = f"`{param}` {problem['ctx']['error']}." if param else f"{problem['ctx']['error']}."
        case _:
            message = f"`{param}`: {problem['msg']}."
    return ApiError(message, param=param)


async def _error_response(request: Request, error: Exception) -> Response:
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    if isinstance(error, RequestValidationError):
        return _invalid(error).response(path)
    if isinstance(error, HTTPException):
        response = ApiError(f"{error.detail}. /openapi.json lists the routes.", error.status_code).response(
            path
        )
        response.headers.update(error.headers or {})
        return response
    assert isinstance(error, ApiError)
    return error.response(path)


def create_app(
    model: ServedModel, metrics: Metrics, scrape: Callable[[], Awaitable[Scrape]], api_key: str
) -> FastAPI:
    # FastAPI's own documentation pages load scripts from another site.
    app = FastAPI(title="maskllm", version=__version__, docs_url=None, redoc_url=None)
    app.state.model, started = model, int(time.time())
    for module in (completions, chat, perplexity, megatron):
        app.include_router(module.router)
    for kind in (ApiError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _error_response)

    @app.get("/v1/models")
    async def models() -> Json:
        card = {"id": model.name, "object": "model", "created": started, "owned_by": "maskllm"}
        return {"object": "list", "data": [card | model.description]}

    @app.get("/health")
    async def health() -> Json:
        if not model.engine.alive():
            raise engine_down()
        return {"status": "ok"}

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response((await scrape()).render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    app.get("/", include_in_schema=False)(_page)
    routes = {route.path for route in app.routes if isinstance(route, APIRoute)}
    app.add_middleware(Guard, options=model.options, key=api_key, metrics=metrics, routes=routes)
    return app
