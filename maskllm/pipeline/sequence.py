"""The stages of a run, in order. A second call skips those that are finished and resumes the rest."""

import logging
import threading
from contextlib import closing
from dataclasses import asdict, replace
from importlib import import_module

from maskllm.config.data import DataOptions
from maskllm.config.export import ExportOptions
from maskllm.data.prepare import Preparation
from maskllm.exports import export
from maskllm.generation.parts import Generation
from maskllm.io import lease
from maskllm.io.storage import Location
from maskllm.learning import Event, ProgressDisplay
from maskllm.learning.identity import UNLOOP
from maskllm.pipeline import scoring, unlooping
from maskllm.pipeline.executor import Executor
from maskllm.pipeline.folder import State, Training
from maskllm.pipeline.metrics import MetricsWriter, open_metrics
from maskllm.pipeline.selecting import select_for_run
from maskllm.pipeline.spec import RunSpec
from maskllm.pipeline.text import notes_on, tokens_to_generate
from maskllm.pipeline.workbench import Workbench
from maskllm.report import RunReport

log = logging.getLogger(__name__)


def run(spec: RunSpec, bench: Workbench, executor: Executor) -> RunReport:
    folder = bench.folder
    packing = [spec.config.format, spec.config.fp8_head] if spec.config.format != "hf" else []
    if folder.holds(spec.identity, packing):
        log.info("%s is finished already.", spec.given.out)
        return RunReport.load(folder.report.fetch().parent)

    with lease.writing(folder.root) as writer, closing(executor):
        folder.end_publishing()
        if not folder.holds(spec.identity, packing):
            state = None if folder.holds(spec.identity) else folder.state_for(spec.identity)
            device = executor.start(
                spec.config, spec.needs(writer, learned=not state or bool(state.training))
            )
            bench.config = replace(spec.config, device=device)
            if state:
                _make_results(spec, bench, state, executor)
            if packing:
                executor.call(_pack, bench, (folder.staged if state else folder).model)
            folder.publish(packing, whole=bool(state))
    return RunReport.load(folder.report.fetch().parent)


def _make_results(spec: RunSpec, bench: Workbench, state: State, executor: Executor) -> None:
    folder = bench.folder
    with open_metrics(folder.root, spec.config.wandb_project, state.id, state.settings) as metrics:
        if spec.config.unloop:
            unlooping.keep_model(bench, executor)
        state = folder.begin(state, spec.given)
        log.info("[1/4] %s the text.", "Generating and tokenising" if spec.config.share else "Tokenising")
        for note in (notes := _prepare_text(bench, state, executor)):
            log.info(note)
        if spec.config.unloop:
            bench.replies = unlooping.write_replies(bench, executor, spec.identity[UNLOOP])

        if state.baseline is None or not folder.prior.exists():
            log.info("[2/4] Making the prior (the mask to start from), and scoring it and the dense model.")
            state.baseline = executor.call(scoring.make_baseline, bench, spec)
            folder.save(state)

        if not folder.learned(state):
            log.info("[3/4] Learning the mask.")
            state.training = _learn(bench, executor, metrics)
            folder.save(state)

    log.info("[4/4] Scoring and exporting the learned mask.")
    if not folder.staged.is_whole():
        baseline = replace(state.baseline, notes=[*state.baseline.notes, *notes])
        executor.call(scoring.finish, bench, spec, baseline, state.training, folder.learned(state))


def _prepare_text(bench: Workbench, state: State, executor: Executor) -> list[str]:
    """Point `bench` at token stores, and return what the user should know about the text."""
    config, folder = bench.config, bench.folder
    if config.data or config.validation_data:
        own = executor.tokenise(Preparation(config, str(folder.tokens), bench.tokenizer))
        bench.config = own.apply(config)
    if config.like:
        bench.selected = select_for_run(bench, executor)
    if not config.unloop and (more := tokens_to_generate(config) - sum(state.generated)) > 0:
        state.generated.append(more)
        folder.save(state)
    for index, tokens in enumerate(state.generated):
        text, store = (folder.generated / str(index) / name for name in ("text", "tokens"))
        generation = Generation(replace(config, seed=(config.seed + index * 1_000_003) % 2**31), text, tokens)
        if not generation.finished:
            bench.unload()  # the sampler loads its own
            executor.generate(generation)
        executor.tokenise(Preparation(DataOptions(data=(str(text),)), str(store), bench.tokenizer))
        bench.generated += (str(store),)
    steps = state.settings.get(UNLOOP) or config.steps  # the rest read the sparse model's replies
    return notes_on(replace(config, steps=steps), bench.text)


def _pack(bench: Workbench, model: Location) -> None:
    paths = {"model": str(model), "mask": "", "out": str(bench.folder.staged.packed)}
    export(bench.config.section(ExportOptions, **paths))


def _learn(bench: Workbench, executor: Executor, metrics: MetricsWriter) -> Training:
    display = ProgressDisplay()
    threading.Thread(target=import_module, args=["matplotlib.figure"]).start()  # the report needs it next

    def observe(event: Event) -> None:
        display(event)
        metrics.write(asdict(event))

    with closing(display):
        training = executor.learn(bench, observe)
    metrics.complete(training.history)
    return training
