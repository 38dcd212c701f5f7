"""The stages of a run, in order. A second call skips those that are finished and resumes the rest."""

import logging
import threading
import time
from contextlib import closing
from dataclasses import asdict, replace
from importlib import import_module

from maskllm.config import Config
from maskllm.config.export import ExportOptions
from maskllm.exports.convert import export
from maskllm.io import lease
from maskllm.io.export_manifest import verify_export
from maskllm.learning import Event, ProgressDisplay
from maskllm.pipeline import gathering, rounds, scoring, spec
from maskllm.pipeline.executor import Executor
from maskllm.pipeline.folder import State, Training
from maskllm.pipeline.inputs import Run, RunInputs
from maskllm.pipeline.metrics import MetricsWriter, open_metrics
from maskllm.pipeline.payback import needs_of
from maskllm.pipeline.text import notes_on, tokens_to_generate
from maskllm.report.run import RunReport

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
            while not folder.holds(run.identity, packing) and (steps := _complete(run, writer, executor)):
                log.info("Going on to %s steps.", f"{steps:,}")
                run = spec.resolve(name, replace(given, steps=steps), executor)
    return RunReport.load(folder.report.fetch().parent)


def _complete(run: Run, writer: str, executor: Executor) -> int:
    """Put the results in place and return 0, or else return the steps of a further round."""
    folder, config = run.folder, run.config
    state = None if folder.holds(run.identity) else folder.state_for(run.identity)
    executor.start(config, needs_of(run, writer, learned=not state or bool(state.training)))
    if state and (steps := _stage_results(run, state, executor)):
        return steps
    if config.packing:
        paths = {"model": str((folder.staged if state else folder).model), "out": str(folder.staged.packed)}
        executor.call(run, export, config.section(ExportOptions, **paths))
    folder.publish(config.packing, whole=bool(state))
    return 0


def _stage_results(run: Run, state: State, executor: Executor) -> int:
    folder, config, started = run.folder, run.config, time.monotonic()
    with open_metrics(folder.root, config.wandb_project, state.id, state.settings) as metrics:
        state = folder.begin(state, run.given, tokens_to_generate(config, config.seq_len))
        verb = "Generating and tokenising" if config.share or config.answers_prompts else "Tokenising"
        log.info("[1/4] %s the text.", verb)
        stores = gathering.gather(run, state.generated, executor)
        text = stores.open(config, run.loaded.tokenizer)
        for note in (notes := [*notes_on(config, text), *filter(None, [text.overflow().note])]):
            log.info(note)
        inputs = RunInputs(run, stores)

        if not (baseline := state.baseline) or not folder.prior.exists():
            log.info("[2/4] Making the prior (the mask to start from), and scoring it.")
            baseline = executor.call(run, scoring.make_baseline, inputs)
            state = folder.save(replace(state, baseline=baseline))

        learning = 0.0
        if not (training := state.training) or not folder.learned(state):
            log.info("[3/4] Learning the mask.")
            begun, training = time.monotonic(), _learn(inputs, executor, metrics)
            learning = min(time.monotonic() - begun, training.seconds)
            state = folder.save(replace(state, training=training))

    if folder.staged.is_whole():
        return 0
    if config.max_hours and not executor.call(run, rounds.is_good_enough, inputs, folder.learned(state)):
        taken = time.monotonic() - started
        state = rounds.with_better_round(state)
        state = folder.save(replace(state, seconds=max(state.seconds + taken, training.seconds)))
        gains = rounds.still_gains(config.steps, training, state.gave_way)
        if gains and (steps := rounds.next_steps(config, training, state.seconds, taken - learning)):
            return steps
        notes.append(rounds.advice(gains))
    log.info("[4/4] Scoring and exporting the learned mask.")
    baseline = replace(baseline, notes=[*baseline.notes, *notes])
    executor.call(run, scoring.finish, inputs, baseline, state.training, folder.learned(state))
    return 0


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
