"""The stages of a run, in order. A second call skips those that are finished and resumes the rest."""

import logging
import threading
from contextlib import closing
from dataclasses import asdict, replace
from importlib import import_module

from maskllm.config import Config
from maskllm.config.export import ExportOptions
from maskllm.exports import export
from maskllm.io import lease
from maskllm.io.export_manifest import verify_export
from maskllm.learning import Event, ProgressDisplay
from maskllm.learning.identity import UNLOOP
from maskllm.pipeline import gathering, scoring, spec
from maskllm.pipeline.executor import Executor
from maskllm.pipeline.folder import State, Training
from maskllm.pipeline.inputs import Run, RunInputs
from maskllm.pipeline.metrics import MetricsWriter, open_metrics
from maskllm.pipeline.needs import needs_of
from maskllm.pipeline.text import notes_on, tokens_to_generate
from maskllm.report import RunReport

log = logging.getLogger(__name__)


def run(name: str, given: Config, executor: Executor) -> RunReport:
    run = spec.resolve(name, given, executor)
    folder, packing = run.folder, run.config.packing
    if folder.holds(run.identity, packing):
        for exported in (folder.model, folder.packed):
            verify_export(exported, read_weights=folder.root.is_local)
        log.info("%s is finished already.", given.out)
    else:
        with lease.writing(folder.root) as writer, closing(executor):
            folder.end_publishing()
            if not folder.holds(run.identity, packing):
                _complete(run, writer, executor)
    return RunReport.load(folder.report.fetch().parent)


def _complete(run: Run, writer: str, executor: Executor) -> None:
    folder, config = run.folder, run.config
    state = None if folder.holds(run.identity) else folder.state_for(run.identity)
    executor.start(config, needs_of(run, writer, learned=not state or bool(state.training)))
    if state:
        _stage_results(run, state, executor)
    if config.packing:
        paths = {"model": str((folder.staged if state else folder).model), "out": str(folder.staged.packed)}
        executor.call(run, export, config.section(ExportOptions, **paths))
    folder.publish(config.packing, whole=bool(state))


def _stage_results(run: Run, state: State, executor: Executor) -> None:
    folder, config = run.folder, run.config
    with open_metrics(folder.root, config.wandb_project, state.id, state.settings) as metrics:
        state = folder.begin(
            state, run.given, 0 if config.unloop else tokens_to_generate(config, config.seq_len)
        )
        log.info(
            "[1/4] %s the text.",
            "Generating and tokenising" if config.share or config.answers_prompts else "Tokenising",
        )
        stores = gathering.gather(run, state.generated, executor)
        text = replace(stores, replies="").open(config, run.loaded.tokenizer)
        steps = run.identity[UNLOOP] or config.steps  # the rest read the sparse model's replies
        for note in (notes := [*notes_on(config, steps, text), *filter(None, [text.overflow().note])]):
            log.info(note)
        inputs = RunInputs(run, stores)

        if not (baseline := state.baseline) or not folder.prior.exists():
            log.info("[2/4] Making the prior (the mask to start from), and scoring it.")
            baseline = executor.call(run, scoring.make_baseline, inputs)
            state = folder.save(replace(state, baseline=baseline))

        if not folder.learned(state):
            log.info("[3/4] Learning the mask.")
            state = folder.save(replace(state, training=_learn(inputs, executor, metrics)))

    log.info("[4/4] Scoring and exporting the learned mask.")
    if not folder.staged.is_whole():
        baseline = replace(baseline, notes=[*baseline.notes, *notes])
        executor.call(run, scoring.finish, inputs, baseline, state.training, folder.learned(state))


def _learn(inputs: RunInputs, executor: Executor, metrics: MetricsWriter) -> Training:
    display = ProgressDisplay()
    threading.Thread(target=import_module, args=["matplotlib.figure"]).start()  # the report needs it next

    def observe(event: Event) -> None:
        display(event)
        metrics.write(asdict(event))

    with closing(display):
        training = executor.learn(inputs, observe)
    metrics.complete(training.history)
    return training
