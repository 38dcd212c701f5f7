"""`maskllm serve`: deploy the model on Ray Serve, and keep it there until a signal comes."""

import dataclasses
import logging
import re
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

from maskllm.config import Config
from maskllm.config.serve import API_KEY_VARIABLE
from maskllm.errors import UserError
from maskllm.io.storage import is_url
from ray_jobs.cluster import connection
from ray_jobs.commands import Result
from serve.access import api_key, is_loopback

log = logging.getLogger(__name__)

APPLICATION = "maskllm"
_NOTICE_SECONDS = 8
_WATCH_SECONDS = 2
_PORTS = range(20_000, 31_000)  # above those of Ray's workers, and below those that Linux hands out


def main(config: Config) -> Result:
    url = f"http://{f'[{config.host}]' if ':' in config.host else config.host}:{config.port}"
    if not (api_key() or is_loopback(config.host) or config.allow_no_key):
        raise UserError(
            f"With no API key, {url} would be open to anyone who can reach it. Set {API_KEY_VARIABLE}, or "
            "add --allow-no-key."
        )
    log.info("Starting a server for %s.", config.model)
    if not connection.is_given(config):  # on a cluster, only the replicas' nodes can tell
        _check_port(config, url)
        if not is_url(config.model):
            from serve.model import check_model

            check_model(config)
    with connection.connect(config):
        from ray import serve

        from serve.deployment import application

        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        target = serve.RunTarget(application(_placed(config), attempts=1), APPLICATION)
        data: dict[str, Any] = {"url": url}
        stop = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        with _serve_instance(config):
            log.info("Loading the model.")
            (handle,) = serve.run_many([target], wait_for_applications_running=False)
            if _wait_until_ready(stop):
                data |= handle.describe.remote().result()
                log.info("Engine: %(engine)s, on %(device)s. Kernel: %(kernel)s.", data)
                log.info("Weights: %(system_fingerprint)s.", data)
                log.info("Serving at %s%s", url, " (on the cluster's head)" * connection.is_given(config))
                _watch(stop)
            log.info("Stopping. Waiting for the running requests to finish.")
    return Result(data, "")


def _check_port(config: Config, url: str) -> None:
    """Ray would silently share a port that another Ray already listens on."""
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        socket.create_server((config.host, config.port), family=family).close()
    except (OSError, TypeError) as error:
        raise UserError(f"Cannot listen on {url} ({error}). Choose another --host or --port.") from error


def _placed(config: Config) -> Config:
    """The config with --replica-cpus filled in. Refuses more replicas than the nodes can hold."""
    from ray_jobs.cluster import resources
    from serve.deployment import replica_resources

    # Nothing adds nodes to a private Ray, so its largest size must fit too.
    count = (connection.is_embedded() and config.max_replicas) or config.replicas
    if connection.is_embedded() and config.replica_cpus is None:
        share = max(1, (int(resources.total("CPU")) - 1) // count)  # one CPU is left for HTTP
        config = dataclasses.replace(config, replica_cpus=share)
    need = {name: amount for name, amount in replica_resources(config).items() if amount}
    nodes = resources.nodes().values()
    room = sum(int(min(node.get(name, 0) // need[name] for name in need)) for node in nodes)
    if room < count:
        each = " and ".join(f"{amount} {name}" for name, amount in need.items())
        raise UserError(
            f"Asked for {count} replica(s) with {each} each, but there is room for {room}: Ray has "
            f"{resources.total('CPU'):g} CPU and {resources.total('GPU'):g} GPU in all. Lower --replicas, "
            "--max-replicas, --replica-cpus or --tensor-parallel."
        )
    return config


def _ingress(config: Config) -> tuple[str, dict[str, str]]:
    """The host that Ray Serve's own servers listen on, and the variables that put HAProxy before them."""
    import ray

    from serve.proxy import HAPROXY_EDITS, HOST_VARIABLE, proxy_environment

    # At Ray's 15 seconds, a proxy is killed as it starts on a busy machine.
    variables = proxy_environment() | {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "30"}
    node = ray.util.get_node_ip_address()
    # HAProxy comes only for Linux. It reaches other nodes' replicas by open ports, which loopback rules out.
    if sys.platform != "linux" or (is_loopback(config.host) and not is_loopback(node)):
        return config.host, variables
    # Ports of its own, so that it never takes another server's replica on this machine for one of its own.
    first = secrets.choice([port for port in _PORTS if not 0 <= config.port - port <= 1000])
    everywhere = "::" if ":" in node else "0.0.0.0"
    return node if is_loopback(node) else everywhere, variables | {
        HOST_VARIABLE: config.host,
        "RAY_SERVE_ENABLE_HA_PROXY": "1",
        **HAPROXY_EDITS,
        "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT": str(first),
        "RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT": str(first + 1),
        "RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT": str(first + 1000),
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "1",  # Ctrl-C would wait for Ray's 30
    }


@contextmanager
def _serve_instance(config: Config) -> Iterator[None]:
    """Ray Serve, listening where asked. At the end our application drains, and others are left running."""
    from ray import serve
    from ray.serve.context import _get_global_client

    if running := _get_global_client(raise_if_no_controller_running=False):
        if APPLICATION in serve.status().applications:
            raise UserError(f"The cluster already runs an application named {APPLICATION}. Stop that first.")
        if (running.http_config.host, running.http_config.port) != (config.host, config.port):
            raise UserError(
                "Ray Serve already runs on the cluster, and its address cannot be changed. "
                f"Use --host {running.http_config.host} --port {running.http_config.port}."
            )
    else:
        host, variables = _ingress(config)
        serve.start(
            proxy_location="HeadOnly",
            http_options={"host": host, "port": config.port},
            logging_config={"enable_access_log": False},
            controller_options={"runtime_env": {"env_vars": variables}},
        )
    try:
        yield
    finally:
        serve.delete(APPLICATION, _blocking=False)  # its own wait ends sooner than a replica's
        while APPLICATION in (others := serve.status().applications):
            time.sleep(0.2)
        if not (running or others or connection.is_embedded()):  # a private Ray is about to end as a whole
            serve.shutdown()


def _cause(detail: str) -> str:
    """Ray hands back only the text of the replica's traceback."""
    if own := re.findall(r"UserError: (.+)", detail):
        return str(own[-1])
    raised = re.findall(r"^[\w.]+(?:Error|Exception): .+", detail, re.MULTILINE)
    return f"The replica did not start. {raised[-1] if raised else detail.strip()}"


def _status() -> tuple[str, str]:
    from ray import serve

    application = serve.status().applications[APPLICATION]
    messages = [application.message, *(one.message for one in application.deployments.values())]
    return application.status, "\n".join(messages)


def _wait_until_ready(stop: threading.Event) -> bool:
    from ray.serve.context import _get_global_client

    noticed = time.monotonic()
    while not stop.wait(0.2):
        status, detail = _status()
        if status == "RUNNING":
            cast(Any, _get_global_client()).wait_for_proxies_serving()
            return True
        if status == "DEPLOY_FAILED":
            raise UserError(_cause(detail))
        if time.monotonic() - noticed > _NOTICE_SECONDS:
            noticed = time.monotonic()
            log.info("Still loading.%s", " Waiting for free CPUs or GPUs." * ("to be scheduled" in detail))
    return False


def _watch(stop: threading.Event) -> None:
    """Say why a later replica refuses to start, which Ray tells only its own logs."""
    from ray.exceptions import RayError

    told = set()
    while not stop.wait(_WATCH_SECONDS):
        with suppress(KeyError, RayError):  # the application is gone, or Ray's controller is restarting
            if "UserError: " in (detail := _status()[1]) and (cause := _cause(detail)) not in told:
                told.add(cause)
                log.warning("A replica did not start. %s", cause)
