"""A client for `PUT /api`."""

import os
from urllib.parse import urlsplit

import httpx

from maskllm.config.serve import API_KEY_VARIABLE
from maskllm.errors import UserError


class Refused(UserError):
    """The server refused one prompt, and may take the next."""


class Client:
    def __init__(self, address: str) -> None:
        base = (address if "://" in address else f"http://{address}").rstrip("/")
        self.url = base.removesuffix("/v1").removesuffix("/api") + "/api"
        key = os.environ.get(API_KEY_VARIABLE, "").strip()
        self._headers = {b"Authorization": f"Bearer {key}".encode()} if key else {}
        try:
            parts = urlsplit(self.url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise UserError(f"{address} is not a server's address. Give one such as http://127.0.0.1:8000.")

    def complete(self, prompt: str, new_tokens: int) -> str:
        """The prompt with its continuation."""
        body = {"prompts": [prompt], "tokens_to_generate": new_tokens}
        try:
            response = httpx.put(
                self.url, json=body, headers=self._headers, timeout=httpx.Timeout(600, connect=10)
            )
            reply = response.json()
        except UnicodeEncodeError as error:
            raise Refused("The prompt is not valid UTF-8.") from error
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            raise UserError(
                f"No reply from {self.url} ({error}). Is `maskllm serve` running there?"
            ) from error
        if response.status_code == 401:
            raise UserError(f"The server wants its API key. Set {API_KEY_VARIABLE}.")
        if response.is_error or not isinstance(reply, dict) or "text" not in reply:
            raise Refused(f"{response.status_code}: {reply}")
        return str(reply["text"][0])
