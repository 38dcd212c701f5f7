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
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException

from maskllm import __version__
from serve.errors import MEGATRON_PATH, ApiError, engine_down, unsupported
from serve.guard import Guard
from serve.metrics import Metrics
from serve.model import ServedModel
from serve.routes import chat, completions, megatron, perplexity, tokens
from serve.routes.common import Json
from serve.routes.dispatch import GuardedRoute

Scrape = Callable[[], Awaitable[bytes]]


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
            return unsupported(str(param))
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
    assert isinstance(error, HTTPException)
    refusal = ApiError(f"{error.detail}. /openapi.json lists the routes.", error.status_code)
    return refusal.response(path, error.headers)


def create_app(model: ServedModel, metrics: Metrics, scrape: Scrape, key: str, handlers: Json) -> FastAPI:
    """`handlers` are the engine's own, by path. They answer in place of our routes."""
    # FastAPI's own documentation pages load scripts from another site.
    app = FastAPI(title="maskllm", version=__version__, docs_url=None, redoc_url=None)
    app.state.handlers, started = handlers, int(time.time())
    app.router.route_class = GuardedRoute
    app.post("/v1/completions")(completions.completions)
    app.post("/v1/chat/completions")(chat.chat_completions)
    app.post("/v1/perplexity")(perplexity.perplexity)
    app.post("/tokenize")(tokens.tokenize)
    app.post("/detokenize")(tokens.detokenize)
    app.put(MEGATRON_PATH)(megatron.generate)
    for kind in (RequestValidationError, HTTPException):  # the guard answers for `ApiError`
        app.add_exception_handler(kind, _error_response)

    @app.post("/v1/responses")
    async def responses(body: Json) -> Json:
        raise ApiError("/v1/responses needs the vLLM engine. Use /v1/chat/completions, or --engine vllm.")

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [await card(model.name)]}

    @app.get("/v1/models/{name:path}")
    async def card(name: str) -> Json:
        model.check_name(name)
        return {"id": name, "object": "model", "created": started, "owned_by": "maskllm"} | model.description

    @app.get("/health")
    async def health() -> Json:
        if not model.engine.alive():
            raise engine_down()
        return {"status": "ok"}

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(await scrape(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    app.get("/", include_in_schema=False)(_page)
    routes = {route.path for route in app.routes if isinstance(route, GuardedRoute)}
    app.add_middleware(Guard, model=model, key=key, metrics=metrics, routes=routes)
    return app
