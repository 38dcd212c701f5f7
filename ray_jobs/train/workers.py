"""One Ray Train job. Its workers start at once, and then run what the driver orders through the relay."""

import logging
import os
import threading
from concurrent.futures import Future, wait
from typing import Any, Self

from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from maskllm.io.scratch import Scratch
from ray_jobs.cluster import connection, resources
from ray_jobs.cluster.relay import Relay
from ray_jobs.train.backend import backend_for

_TRAIN_SETTINGS = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # that folder is on the driver's node only
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # the driver watches, with no barrier in each step
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
}


class _LeanTrainer(DataParallelTrainer):
    """Without helpers that we have no use for. Each is a process that the workers would wait seconds for."""

    def _create_default_callbacks(self) -> list[Any]:
        unused: list[type] = [DatasetsCallback]  # the workers read token stores
        if connection.is_embedded():  # all of this Ray ends with the driver
            unused.append(PlacementGroupCleanerCallback)
        return [callback for callback in super()._create_default_callbacks() if type(callback) not in unused]


class Workers:
    def __init__(self, request: resources.Request, wait: float, nodes: list[str] | None = None) -> None:
        """`nodes` has the id of each worker's node, where that is not to be chosen here."""
        for name, value in _TRAIN_SETTINGS.items():
            os.environ.setdefault(name, value)
        logging.getLogger("ray.train").setLevel(logging.ERROR)
        self.nodes = nodes or resources.place(request, wait)
        self.relay = Relay()
        self.fitting: Future[object] = Future()
        self._scratch = Scratch()
        trainer = _LeanTrainer(
            self.relay.obey,
            backend_config=backend_for(request.gpu, str(self._scratch.path)),
            scaling_config=ScalingConfig(  # type: ignore[call-arg]  # mypy sees the classes of Train V1
                num_workers=request.workers,
                use_gpu=request.gpu,
                resources_per_worker=request.per_worker,
                label_selector=[{"ray.io/node-id": node} for node in self.nodes],
            ),
            # Ray Train stores nothing that we need: our own checkpoints outlive a change of layout.
            run_config=RunConfig(
                storage_path=str(self._scratch.path),
                failure_config=FailureConfig(  # type: ignore[call-arg]
                    max_failures=0, controller_failure_limit=0, max_preemption_failures=0
                ),
            ),
        )
        # Off the main thread, Ray Train leaves the signals to us. Exit need not wait for a daemon.
        threading.Thread(target=self._fit, args=(trainer,), daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or issubclass(kind, Exception):  # after a signal, nothing is waited for
            self.dismiss()
        self._scratch.__exit__()

    def dismiss(self) -> None:
        """End the job, after the work that it has. A job that hangs is left to end with the driver."""
        if not self.fitting.done():
            self.relay.ask_to_stop()
            self.relay.order(None)
            wait([self.fitting], timeout=120)
        if self.fitting.done():
            self.relay.close()

    def _fit(self, trainer: DataParallelTrainer) -> None:
        try:
            self.fitting.set_result(trainer.fit())
        except BaseException as error:
            self.fitting.set_exception(error)
