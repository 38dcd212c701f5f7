"""Who may ask: whoever has the API key or, where there is none, programs on this machine."""

import hashlib
import hmac
import ipaddress
import os
import re
from contextlib import suppress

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


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def stranger_refusal(scope: Scope, path: str, opened: bool) -> ApiError | None:
    """With no key, the 403 for another site's page, and for another machine unless it was `opened`."""
    if path in OPEN_PATHS:
        return None
    headers = Headers(scope=scope)
    host = headers.get("host", "localhost")
    if "origin" in headers and headers["origin"].partition("://")[2] != host:
        return ApiError(
            f"Another site's page may call this server only with a key. Set {API_KEY_VARIABLE}.", 403
        )
    # A page can point its own name at this machine, and is then no other site to the browser.
    name, (client, _) = re.sub(r":\d+$", "", host).strip("[]"), scope.get("client") or ("", 0)
    if opened or (is_loopback(name) and is_loopback(client)):
        return None
    return ApiError(
        "This server has no key, so it answers only its own machine, at localhost or a loopback address. "
        f"Start it with {API_KEY_VARIABLE} set, or with --allow-no-key.",
        403,
    )
