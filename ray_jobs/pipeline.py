"""From text to an evaluated sparse model. A second call skips what is finished and resumes the rest."""

import logging
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial

import torch

from maskllm.config import Config
from maskllm.config.cluster import JobOptions
from maskllm.config.common import OutputOptions
from maskllm.config.data import DataOptions
from maskllm.config.file import config_text
from maskllm.config.learn import LearnOptions
from maskllm.learning import Event, ProgressDisplay, as_begun
from maskllm.report import RunReport
from ray_jobs import cluster, lease, nodes, preflight, resources, stages
from ray_jobs.metrics import Metrics, open_metrics
from ray_jobs.prepare import prepare
from ray_jobs.run_folder import RunFolder, State, Training
from ray_jobs.train import supervise
from ray_jobs.worker import learn_on_rank

log = logging.getLogger(__name__)


def run(given: Config, command: str, with_sparsegpt: bool) -> RunReport:
    """`command` repeats the run. `with_sparsegpt` scores that method even where it is not the prior."""
    folder = RunFolder(given.out)
    folder.require_ours()
    given = folder.as_begun(given)
    checked = preflight.check(given)
    if folder.state_for(checked.settings).training and folder.is_finished():
        log.info("%s is finished already.", given.out)
        return RunReport.load(folder.report.fetch().parent)

    with _writing(folder) as writer, cluster.connect(given):
        _end_cleanly_on_sigterm()
        state = folder.state_for(checked.settings)
        config, request = _fit_to_cluster(as_begun(checked.config, folder.checkpoints))
        needs = _needs(checked, folder, state, writer)
        nodes.check_all(needs)
        task = partial(cluster.run_on_gpu, gpu=request.gpu, wait=config.wait_for_resources)
        if request.gpu:
            task(stages.check_memory, config)

        with open_metrics(folder.root, config.wandb_project, state.id, state.settings) as metrics:
            folder.begin(state)
            _save_config(folder, given)
            log.info("[1/4] Tokenising the text.")
            config = prepare(config, str(folder.tokens)).apply(config)

            if state.baseline is None or not folder.prior.exists():
                log.info("[2/4] Making the prior mask, and scoring what the learned one must beat.")
                state.baseline = task(stages.make_baseline, config, with_sparsegpt)
                folder.save(state)

            if state.training is None or not folder.holds_result(state.training):
                log.info("[3/4] Learning, on %s.", request)
                state.training = _learn(config, request, needs, metrics)
                folder.save(state)

        log.info("[4/4] Scoring and exporting the learned mask.")
        report = task(stages.finish, config, state.baseline, state.training, given, command)
        folder.weights.delete()
        return report


@contextmanager
def _writing(folder: RunFolder) -> Iterator[str]:
    existed = folder.root.exists()
    try:
        with lease.exclusive(folder.root) as writer:
            folder.remove_leftovers()
            yield writer
    finally:
        with suppress(OSError):
            if not existed and not folder.root.children():  # a refusal leaves nothing behind
                folder.root.delete()


def _end_cleanly_on_sigterm() -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def _fit_to_cluster(config: Config) -> tuple[Config, resources.Request]:
    """Settle the device here, so that a worker does not take a GPU that Ray has not given to it."""
    # Ray also counts a GPU that this machine's build of torch cannot use.
    found = torch.cuda.is_available() if cluster.is_embedded() else resources.total("GPU") > 0
    gpu = config.device == "cuda" or (config.device == "auto" and found)
    share = resources.total("CPU") // config.workers if cluster.is_embedded() else 1
    cpus = config.cpus_per_worker or max(1, share)
    request = resources.Request(config.workers, cpus, gpu, together=config.tensor_parallel)
    resources.place(request, config.wait_for_resources)  # a refusal should come before the long work
    return replace(config, device="cuda" if gpu else "cpu"), request


def _needs(checked: preflight.Checked, folder: RunFolder, state: State, writer: str) -> nodes.Needs:
    config = checked.config
    # An old checkpoint goes only when the new one is whole. A mask, like its prior, has a bit for a weight.
    checkpoints = (config.keep_checkpoints + 1) * checked.checkpoint_bytes - folder.checkpoints.size()
    results = checked.model_bytes * (3.125 if config.update_weights else 1.125)
    return nodes.Needs(
        out=folder.root,
        writer=writer,
        inputs=checked.inputs,
        out_bytes=int(results) + (0 if state.training else max(0, checkpoints)),
        staging_bytes=max(checked.model_bytes, checked.checkpoint_bytes),
    )


def _save_config(folder: RunFolder, given: Config) -> None:
    text = config_text(replace(given, address=""), (LearnOptions, DataOptions, OutputOptions, JobOptions))
    (folder.root / "config.yaml").write_bytes(text.encode())


def _learn(config: Config, request: resources.Request, needs: nodes.Needs, metrics: Metrics) -> Training:
    display = ProgressDisplay()

    def observe(event: Event) -> None:
        display(event)
        metrics.write(asdict(event))

    training: Training = supervise(partial(learn_on_rank, config, needs), request, config, observe)
    metrics.complete(training.history)
    return training
