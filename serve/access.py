"""The API key. Both a replica and Ray's proxy check it."""

import hashlib
import hmac
import os

from starlette.datastructures import Headers
from starlette.types import Scope

from maskllm.config.serve import API_KEY_VARIABLE
from serve.errors import ApiError

OPEN_PATHS = ("/", "/health", "/-/healthz")  # the last is the proxy's own


def api_key() -> str:
    return os.environ.get(API_KEY_VARIABLE, "").strip()


def key_digest(key: str) -> str:
    """Empty for no key. All others have one length, so that timing tells nothing about the key's."""
    return key and hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()


def key_refusal(scope: Scope, path: str, digest: str) -> ApiError | None:
    """The 401 for a request that needs the key with this digest, and does not have it."""
    if not digest or path in OPEN_PATHS:
        return None
    scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
    given = hashlib.sha256(key.strip().encode("latin-1")).hexdigest()
    if hmac.compare_digest(given, digest) and scheme.lower() == "bearer":
        return None
    return ApiError(f"Send the server's {API_KEY_VARIABLE} as `Authorization: Bearer KEY`.", 401)
