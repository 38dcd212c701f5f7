"""Ray Serve's HAProxy, which sends requests straight to the replicas, held to this server's promises.

Ray has no settings for most of this, so its configuration is edited here. Ray's version is pinned.
"""

import asyncio
import dataclasses
import os
import socket
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray._private import utils
from ray.serve._private import controller, haproxy

from serve.errors import MEGATRON_PATH, RETRY_SECONDS, no_replica
from serve.proxy import HOST_VARIABLE

_DOWN, _MEGATRON_DOWN = (bytes(no_replica().response(path).body).decode() for path in ("", MEGATRON_PATH))
_ANSWER = f"content-type application/json lf-string %[var(txn.down)] hdr Retry-After {RETRY_SECONDS}"
_ERRORS = f"""http-request set-var-fmt(txn.down) '{_DOWN}'
    http-request set-var-fmt(txn.down) '{_MEGATRON_DOWN}' if {{ path {MEGATRON_PATH} }}
    http-error status 502 {_ANSWER}
    http-error status 503 {_ANSWER}
    http-after-response set-status 503 if {{ status 502 }}"""
# A replica needs its connections reused: a new one for each request doubles its work. But when a reused one
# breaks, HAProxy hangs up with no reply. So a first stage, which reuses none, turns that into an error.
_FIRST_STAGE = """listen first_stage
    bind {{ config.http_options.host }}:{{ config.frontend_port }}
    option forwardfor except 127.0.0.1
    option http-server-close
    server second_stage unix@{{ config.server_state_base }}/http
"""
# The start of a line in Ray's template, and what takes the line's place.
_EDITS = {
    "bind {{ config.frontend_host }}": "bind unix@{{ config.server_state_base }}/http\n" + _ERRORS,
    "frontend http_frontend": f"{_FIRST_STAGE}{_ERRORS}\nfrontend http_frontend",
    "errorfile ": "",
    "http-request return status 404 ": f"http-request return status 503 {_ANSWER}",
    "http-request return status {{ route_info.status }}": "",  # a replica answers /-/routes, given the key
    "hard-stop-after ": "",  # it would cut every long stream two minutes after any replica came or went
    "maxconn ": "fd-hard-limit 131072",  # at Ray's 4,096 connections, clients would hang and get no 429
    "log {{ config.log_target }}": "",  # requests would go to the machine's syslog
}


def edited(template: str) -> str:
    lines = [line.strip() for line in template.splitlines()]
    for start, new in _EDITS.items():
        assert any(line.startswith(start) for line in lines), f"Ray's template has no `{start}`"
        lines = [new if line.startswith(start) else line for line in lines]
    return "\n".join(lines)


def _private_api(cfg: Any, config_file_path: str) -> Any:
    """Ray would keep the files in one folder for all users, with an admin socket that any may use."""
    folder = Path(ray.get_runtime_context().get_temp_dir(), f"haproxy-{os.getpid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    host = os.environ.get(HOST_VARIABLE, cfg.http_options.host)
    host = host if ":" in host else socket.gethostbyname(host)
    files = ("socket_path", "metrics_socket_path", "exporter_socket_path", "server_state_file")
    ours: dict[str, Any] = {name: str(folder / name.partition("_")[0]) for name in files} | {
        "server_state_base": str(folder),
        "metrics_auth_required": True,  # its metrics and statistics are then on a Unix socket, not a port
        "http_options": cfg.http_options.model_copy(update={"host": host}),
    }
    return _RayApi(dataclasses.replace(cfg, **ours), config_file_path=str(folder / "haproxy.cfg"))


_RayApi = haproxy.HAProxyApi
_RayManager: Any = vars(haproxy)["HAProxyManager"].__ray_actor_class__


class HAProxyManager(_RayManager):  # type: ignore[misc]
    def __init__(self, *args: Any, **named: Any) -> None:
        vars(haproxy).update(
            HAPROXY_CONFIG_TEMPLATE=edited(vars(haproxy)["HAPROXY_CONFIG_TEMPLATE"]),
            HAProxyApi=_private_api,
            start_metrics_wsgi_server=lambda *_, **__: None,  # it listens on all interfaces
        )
        if utils.detect_fate_sharing_support():  # else HAProxy could outlive a killed Ray, and keep the port
            dying = partial(asyncio.create_subprocess_exec, preexec_fn=utils.set_kill_on_parent_death_linux)
            vars(asyncio)["create_subprocess_exec"] = dying
        super().__init__(*args, **named)


def install() -> None:
    """Ray's controller calls this as it starts. It affects every application of the cluster."""
    vars(controller)["HAProxyManager"] = ray.remote(num_cpus=0)(HAProxyManager)
