"""Errors that become HTTP replies."""

from collections.abc import Mapping
from typing import Any

from starlette.responses import JSONResponse

MEGATRON_PATH = "/api"
RETRY_SECONDS = 2
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


class ApiError(Exception):
    """`param` names the field at fault. Messages go to the client, and never to a log."""

    def __init__(self, message: str, status: int = 400, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": None}}

    def response(self, path: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
        """OpenAI's error shape, except in Megatron's protocol, where an error is a bare string."""
        response = JSONResponse(str(self) if path == MEGATRON_PATH else self.body(), self.status, headers)
        if self.status in (429, 503):
            response.headers["Retry-After"] = str(RETRY_SECONDS)
        elif self.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response


def unsupported(field: str) -> ApiError:
    return ApiError(f"`{field}` is not supported by this server's engine. Leave it out.", param=field)


def engine_down() -> ApiError:
    return ApiError("The engine has stopped and is being replaced. Try again shortly.", 503)


def no_replica() -> ApiError:
    return ApiError("No replica answered: the server is starting, stopping or replacing one. Try again.", 503)


def queue_full() -> ApiError:
    return ApiError("The server's queue is full (--max-queue). Try again shortly.", 429)


def out_of_memory() -> ApiError:
    return ApiError("The server ran out of memory. Try again, or send less at once.", 503)


def not_finite() -> ApiError:
    return ApiError(
        "The model's output on this input is not finite. Serve it with --dtype bfloat16 or float32.", 422
    )
