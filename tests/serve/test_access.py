"""A server with no key. These requests go straight to the app, over no socket."""

import asyncio

import httpx
import pytest

from maskllm.config.serve import DeploymentOptions
from maskllm.errors import UserError
from support.cli import run_cli
from support.serving import keyless_app

HERE, AWAY = "127.0.0.1", "192.0.2.7"
# Who asks, with which headers; and whether it is answered by default, and with --allow-no-key.
REQUESTS = [
    (HERE, {"Host": "127.0.0.1:8000"}, True, True),
    ("::1", {"Host": "[::1]:8000", "Origin": "http://[::1]:8000"}, True, True),
    (HERE, {"Host": "localhost:9000", "Origin": "http://localhost:9000"}, True, True),  # through a tunnel
    (HERE, {"Host": "localhost:8000", "Origin": "http://localhost:3000"}, False, False),
    (HERE, {"Host": "localhost", "Origin": "https://example.com"}, False, False),
    (HERE, {"Host": "localhost", "Origin": "null"}, False, False),
    (HERE, {"Host": "example.com:8000", "Origin": "http://example.com:8000"}, False, True),
    (HERE, {"Host": "127.0.0.1.example.com"}, False, True),
    (AWAY, {"Host": "localhost:8000"}, False, True),
]


async def statuses(app, client, headers):
    transport = httpx.ASGITransport(app, client=(client, 1))
    async with httpx.AsyncClient(transport=transport, base_url="http://app", headers=headers) as http:
        replies = await http.post("/tokenize", json={"prompt": "a"}), await http.get("/v1/models")
        return [reply.status_code for reply in (*replies, await http.get("/health"))]


@pytest.mark.parametrize("opened", [False, True])
def test_other_sites_and_machines_are_refused(plain, opened):
    with keyless_app(plain, allow_no_key=opened) as app:
        for client, headers, *answered in REQUESTS:
            expected = 200 if answered[opened] else 403
            assert asyncio.run(statuses(app, client, headers)) == [expected, expected, 200], (client, headers)


@pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecationWarning")  # Ray's own
def test_a_replica_with_no_key_refuses_a_haproxy_that_hides_its_clients(monkeypatch):
    from serve.deployment import _load

    monkeypatch.setenv("RAY_SERVE_ENABLE_HA_PROXY", "1")
    with pytest.raises(UserError, match="every machine"):
        _load(DeploymentOptions(model="m"), "weights", key="")


@pytest.mark.parametrize(
    ("key", "flags", "cause"),
    [
        (" ", [], "--allow-no-key"),
        ("", ["--allow-no-key"], "does not exist"),
        ("a key", [], "does not exist"),
    ],
)
def test_listening_beyond_loopback_takes_a_key_or_a_flag(key, flags, cause, monkeypatch):
    monkeypatch.setenv("MASKLLM_API_KEY", key)
    monkeypatch.setattr("ray_jobs.commands.serve._check_port", lambda *_: None)  # so that nothing binds
    code, _, err = run_cli("serve", "--model", "./missing", "--host", "0.0.0.0", *flags)
    assert (code, cause in err) == (2, True)
