"""Where each stage of a run happens on Ray.

On a cluster, each stage takes its GPUs when its turn comes. On a private Ray the machine is ours, so the
training workers start at once: they import and compile while this process tokenises and makes the prior.
That is why this module imports neither torch nor the stages until it needs them.
"""

from __future__ import annotations

import logging
import math
import signal
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from maskllm.config import Config
from maskllm.config.data import PrepareOptions
from maskllm.errors import UserError
from ray_jobs.cluster import connection

if TYPE_CHECKING:
    from maskllm.config.generate import GenerationOptions
    from maskllm.config.settled import Settled
    from maskllm.data.prepare import Preparation, Prepared
    from maskllm.generation.job import GenerationJob
    from maskllm.generation.parts import Generation, Parts
    from maskllm.io.generated import Generated
    from maskllm.learning import Event
    from maskllm.pipeline.folder import Training
    from maskllm.pipeline.inputs import Run, RunInputs
    from maskllm.pipeline.needs import Needs
    from maskllm.retrieval.embedding import Embedding
    from ray_jobs.cluster.relay import Relay
    from ray_jobs.cluster.resources import Request
    from ray_jobs.train.workers import Workers

T = TypeVar("T")
log = logging.getLogger(__name__)

SHARED_GPU = 0.4  # where learning fills less of a GPU than this, the other stages fit beside it
FEW_BLOCKS = 128  # of chunks; one GPU embeds as many in about the time that Ray Data needs to start


class OnRay:
    def __init__(self, config: Config) -> None:
        self.holds_model = not connection.is_given(config)
        self._options, self._stack = config, ExitStack()
        self._workers: Workers | None = None  # started ahead of their stage
        self._beside = False  # whether the other stages run in this process, beside the workers

    def start_workers(self) -> None:
        """For a private Ray, where they fit."""
        request = self._request()
        from ray_jobs.cluster import resources
        from ray_jobs.train import workers

        if connection.is_embedded() and not self._workers and not resources.shortfall(request):
            self._workers = self._stack.enter_context(workers.Workers(request, wait=0))
            whole = not self._options.by_blocks
            self._workers.relay.order(lambda _: _import_libraries(request.gpu, whole))

    def device(self, config: Config) -> str:
        """Never `auto`, so that a worker does not take a GPU that Ray has not given to it."""
        return "cuda" if self._request().gpu else "cpu"

    def gpu_bytes(self, config: Config) -> int | None:
        if not self._request().gpu:
            return None
        from maskllm.pipeline import training

        return self.compute(partial(training.gpu_bytes, config), gpu=True)

    def start(self, config: Settled, needs: Needs) -> None:
        request, self._needs, wait = self._request(), needs, config.wait_for_resources
        from maskllm.pipeline import training
        from ray_jobs.cluster import nodes, resources, tasks

        if not self._workers:
            resources.place(request, wait)  # a refusal should come before the long work
        if connection.is_embedded():
            needs.check_disk()
            self._beside = not request.gpu or training.gpu_share(config) < SHARED_GPU
        else:
            nodes.require_ready(request.gpu)
            tasks.on_each_node(needs.check_access)
            tasks.on_each_node(needs.check_disk)
            if request.gpu:
                tasks.run(training.gpu_share, config, gpu=True, wait=wait)
        if self._workers and self._beside:
            self._workers.relay.order(lambda _: training.warm_up(config))

    def generate(self, generation: Generation) -> Generated:
        if self._is_alone_on_cpus():
            return generation.run()

        def write(assignment: GenerationJob, parts: range) -> Parts:
            from maskllm.generation.part_writer import PartWriter
            from maskllm.generation.parts import in_place
            from maskllm.inference.engines import shards

            device = self.device(self._options)
            split = shards(assignment.options, device == "cuda")
            options = replace(assignment.options, device=device, tensor_parallel=split)
            most = math.ceil(len(parts) / 8)
            if most == split == 1 and self._beside:  # spares starting Ray Data, and the workers once more
                return in_place(assignment, parts)
            engines = self._engines_per_gpu(options, most) if device == "cuda" else 1
            start = partial(PartWriter, replace(assignment, options=options))
            return self._in_pool(start, parts, most, whole_nodes=True, gpus=split, sharing=engines)

        return generation.run(write)

    def embed(self, embedding: Embedding) -> None:
        if self._is_alone_on_cpus() or (self.holds_model and len(embedding.missing()) <= FEW_BLOCKS):
            embedding.run()
        else:
            start = partial(embedding.worker, self.device(self._options))
            embedding.run(lambda _, blocks: self._in_pool(start, blocks, len(blocks)))

    def compute(self, work: Callable[[], T], gpu: bool = False) -> T:
        if self.holds_model:
            return work()
        self._request()
        from ray_jobs.cluster import tasks

        return tasks.run(work, gpu=gpu, wait=self._options.wait_for_resources)

    def tokenise(self, preparation: Preparation, workers: int = PrepareOptions.workers) -> Prepared:
        if preparation.is_small:
            return preparation.run()
        self._dismiss_workers()
        self._request()
        from ray_jobs.prepare import chunks_on_ray

        return preparation.run(partial(chunks_on_ray, workers=workers, wait=self._options.wait_for_resources))

    def call(self, run: Run, stage: Callable[..., T], *arguments: Any) -> T:
        from ray_jobs.cluster import tasks

        if self._beside:
            return stage(*arguments)
        self._dismiss_workers()
        run.loaded.unload()
        gpu, wait = run.config.device == "cuda", self._options.wait_for_resources
        return tasks.run(stage, *arguments, gpu=gpu, wait=wait)

    def learn(self, inputs: RunInputs, observe: Callable[[Event], None]) -> Training:
        from ray_jobs.train import supervisor

        request = self._request()
        log.info("Using %s.", request)
        job = partial(_learn_on_rank, inputs, self._needs)
        started, self._workers = self._workers, None  # they end with this job
        outcome: Training = supervisor.supervise(job, request, self._options, observe, started)
        return outcome

    def close(self) -> None:
        self._stack.__exit__(*sys.exc_info())  # Ray's logs are kept if an error is on its way

    def _is_alone_on_cpus(self) -> bool:
        """One process then already uses all the cores that there are."""
        import torch

        return self.holds_model and (self._options.device == "cpu" or not torch.cuda.is_available())

    def _engines_per_gpu(self, options: GenerationOptions, most: int) -> int:
        """Each needs a core, and no GPU gets a second one while `most` leaves another without any."""
        self._dismiss_workers()
        from maskllm.inference.engines import engines_per_gpu
        from ray_jobs.cluster import resources

        gpus = max(1, min(self._options.workers, resources.total("GPU")))
        wanted = int(min(most, resources.total("CPU")) // gpus)
        if wanted < 2:
            return 1
        return min(wanted, self.compute(partial(engines_per_gpu, options), gpu=True))

    def _in_pool(
        self,
        start: Callable[[], Callable[[int], T]],
        items: Sequence[int],
        most: int,
        whole_nodes: bool = False,
        gpus: int = 1,
        sharing: int = 1,
    ) -> Generator[T, None, None]:
        """On up to `most` actors of `gpus` each. With no GPU, one has a CPU, or with `whole_nodes` a node."""
        self._dismiss_workers()
        gpu, options = self._request().gpu, self._options
        from ray_jobs import pool
        from ray_jobs.cluster import resources

        cores = [node["CPU"] for node in resources.nodes().values() if node.get("CPU")]
        cpus = min(cores, default=1) if whole_nodes and not gpu else 1
        each = gpus if gpu else 1
        request = resources.Request(min(options.workers, most * each), cpus, gpu, together=each)
        return pool.in_order(start, items, request, options.wait_for_resources, sharing)

    def _dismiss_workers(self) -> None:
        """They hold all of the machine."""
        if self._workers:
            self._workers.dismiss()
        self._workers = None

    def _request(self) -> Request:
        """What learning will ask for. The first call starts or joins Ray."""
        self._stack.enter_context(connection.connect(self._options))
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        from ray_jobs.cluster import resources

        options, private = self._options, connection.is_embedded()
        gpu = options.device == "cuda" or (options.device == "auto" and resources.total("GPU") > 0)
        if gpu and private and options.device == "auto":
            import torch

            if not torch.cuda.is_available():
                raise UserError(
                    f"This machine has a GPU that torch {torch.__version__} cannot use. Install a CUDA build "
                    "of torch (CUDA 13 needs NVIDIA's driver 580 or later), or add --device cpu."
                )
        cpus = options.cpus_per_worker or max(1, private * resources.total("CPU") // options.workers)
        return resources.Request(options.workers, cpus, gpu, together=options.tensor_parallel)


def _import_libraries(gpu: bool, deepspeed: bool) -> None:
    import torch

    import maskllm.pipeline.training

    device = torch.device("cuda", torch.cuda.current_device()) if gpu else torch.device("cpu")
    if deepspeed:
        maskllm.learning.import_deepspeed(device)


def _learn_on_rank(inputs: RunInputs, needs: Needs, relay: Relay) -> None:
    """Rank 0 sends the events and the outcome."""
    from maskllm.io import lease
    from maskllm.io.storage import StoreError
    from maskllm.learning import Interrupted
    from maskllm.pipeline import training
    from ray_jobs.cluster.relay import Finished

    try:
        needs.check_access()  # this node may have joined after the others were checked
        with lease.serving(needs.out, needs.writer):
            how = {"distributed": True, "observe": relay.send, "should_stop": relay.should_stop}
            outcome = training.learn(inputs, **how)
        if outcome:
            relay.send(Finished(outcome))
    except Interrupted:
        return
    except UserError as error:
        if not isinstance(error, StoreError):  # an object store that failed may work on the next attempt
            relay.send(error)
        raise  # so that Ray Train ends the ranks that wait for this one
