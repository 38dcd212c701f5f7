"""The Ray Serve application. Its import path is `serve.deployment:build`."""

import asyncio
import gc
import json
import logging
import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import ray
from ray import serve
from ray.serve.config import BackpressureConfig

from maskllm.config.file import suggestion
from maskllm.config.schema import options_of
from maskllm.config.serve import API_KEY_VARIABLE, SURGE_PERCENT, USUAL_RUNNING, DeploymentOptions
from maskllm.errors import UserError
from serve.access import api_key
from serve.errors import RETRY_SECONDS
from serve.metrics import Metrics, render
from serve.proxy import hides_clients
from serve.weights import weights_name

if TYPE_CHECKING:
    from fastapi import FastAPI
    from prometheus_client import Metric

    from serve.model import ServedModel

log = logging.getLogger("ray.serve")

DRAIN_SECONDS = 60
# Ray passes on this many more requests than a replica accepts. /health and /metrics then still reach a full
# replica, and the app, not Ray, refuses the rest.
_HEADROOM = 256
_MOST_RUNNING = 1024  # that vLLM chooses on any GPU
_SCRAPE_SECONDS = 5


def _keep_on_loopback() -> None:
    """Each replica opens a gRPC port on all interfaces, and Ray has no setting for it."""
    from ray.serve._private import replica

    bind = vars(replica)["add_port_to_grpc_server"]
    vars(replica)["add_port_to_grpc_server"] = lambda server, _: bind(server, "127.0.0.1:0")


def _load(options: DeploymentOptions, weights: str, key: str) -> "ServedModel":
    if hides_clients() and not (key or options.allow_no_key):
        raise UserError(
            "Behind this cluster's HAProxy, a server with no key would answer every machine. "
            f"Set {API_KEY_VARIABLE}, or add --allow-no-key."
        )
    from serve.model import ServedModel  # only replicas need torch

    return ServedModel(options, weights)


@serve.ingress()
class Model:
    """One replica: an engine, and the app in front of it."""

    async def __init__(self, options: DeploymentOptions, weights: str, key: str) -> None:  # type: ignore[misc]
        self._key = key or api_key()
        if ray.util.get_node_ip_address() == "127.0.0.1":
            _keep_on_loopback()
        if options.device == "auto" and not ray.get_gpu_ids():
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the node's GPUs, if any, were given to others
        # In a thread, so that Ray can stop the replica meanwhile.
        self._model = await asyncio.to_thread(_load, options, weights, self._key)
        self._metrics = Metrics(self._model.engine)
        self._context = serve.get_replica_context()
        self._peers = serve.get_deployment_handle(self._context.deployment, self._context.app_name)
        await self._model.warm_up()
        self._handlers = {}
        if self._model.engine.name == "vllm":
            from serve.routes.vllm_handlers import vllm_handlers

            self._handlers = await vllm_handlers(self._model)
        gc.freeze()  # else a full collection walks all of torch and vLLM, and stalls every stream
        log.info("Serving %s: %s", self._model.name, json.dumps(self.describe()))

    def __serve_build_asgi_app__(self) -> "FastAPI":
        from serve.app import create_app

        return create_app(self._model, self._metrics, self._scrape, self._key, self._handlers)

    def describe(self) -> dict[str, Any]:
        return self._model.description | {"needs_key": bool(self._key)}

    async def snapshot(self) -> list["Metric"]:
        return self._metrics.snapshot(replica=self._context.replica_id.unique_id, weights=self._model.weights)

    async def _scrape(self) -> bytes:
        """A scrape lands on one replica, so that one asks the others."""
        options, found = self._model.options, []
        if (options.max_replicas or options.replicas) > 1:
            with suppress(TimeoutError, serve.exceptions.RayServeException):
                call = self._peers.broadcast("snapshot")
                found = await call.results_async(timeout_s=_SCRAPE_SECONDS, return_exceptions=True)
        return render([item for item in found if isinstance(item, list)] or [await self.snapshot()])

    async def check_health(self) -> None:
        if not self._model.engine.alive():
            raise RuntimeError("The engine has stopped.")

    def __del__(self) -> None:
        if hasattr(self, "_model"):
            self._model.engine.close()


def replica_resources(options: DeploymentOptions) -> dict[str, int]:
    has_gpus = options.device == "cuda" or (options.device == "auto" and "GPU" in ray.cluster_resources())
    return {"CPU": options.replica_cpus or 1, "GPU": options.tensor_parallel if has_gpus else 0}


def application(options: DeploymentOptions, attempts: int = 3) -> serve.Application:
    """`attempts` is how often the first replica may fail to start."""
    resources = replica_resources(options)
    autoscaling = {
        "min_replicas": options.replicas,
        "max_replicas": options.max_replicas,
        "target_ongoing_requests": (options.max_running or USUAL_RUNNING) * 0.75,
        "look_back_period_s": 15,
        "upscale_delay_s": 10,
    }
    grow = (options.max_replicas or 0) > options.replicas
    size: dict[str, Any] = {"autoscaling_config": autoscaling} if grow else {"num_replicas": options.replicas}
    deployment = serve.deployment(
        Model,
        ray_actor_options={
            "num_cpus": resources["CPU"],
            "num_gpus": resources["GPU"],
            # Else each token would cross from the app's thread to the HTTP server's.
            "runtime_env": {"env_vars": {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0"}},
        },
        max_ongoing_requests=(options.max_running or _MOST_RUNNING) + options.max_queue + _HEADROOM,
        max_queued_requests=options.max_queue + _HEADROOM,
        backpressure_config=BackpressureConfig(status_code=429, retry_after_s=RETRY_SECONDS),
        max_surge_percent=SURGE_PERCENT,
        max_constructor_retry_count=attempts,
        health_check_period_s=0.3,  # so that /health knows of a death within a second
        graceful_shutdown_wait_loop_s=0.5,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        logging_config={"enable_access_log": False},
        **size,
    )
    return deployment.bind(options.section(DeploymentOptions), weights_name(options), api_key())


def build(args: dict[str, Any]) -> serve.Application:
    """For `serve run` and RayService. `args` are the flags of `maskllm serve` except host, port, address."""
    values = {key.replace("-", "_"): value for key, value in args.items()}
    known = options_of(DeploymentOptions)
    for key in values.keys() - known.keys():
        raise UserError(f"The application takes no argument {key}.{suggestion(key, known)}")
    if not values.get("model"):
        raise UserError("The application needs the argument `model`: a folder, a hub name or a URL.")
    if isinstance(values.get("vllm_args"), dict):
        values["vllm_args"] = json.dumps(values["vllm_args"])
    options = DeploymentOptions(**values)
    if options.device == "auto" and not ray.is_initialized():
        raise UserError("`serve run` has not joined the cluster yet, so pass device=cuda or device=cpu.")
    return application(options)
