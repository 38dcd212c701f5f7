"""The model work before and after the learning. Each function is one task, and none of them knows of Ray."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import safe_open
from transformers import PreTrainedModel

from maskllm import data, models, oneshot
from maskllm.config import Config
from maskllm.config.prune import METHODS
from maskllm.evaluation import Score, perplexity
from maskllm.exports import export_model
from maskllm.exports.write import card_for
from maskllm.layers import Selection, select_layers
from maskllm.learning import check_prior, check_run
from maskllm.learning.recipes import recipe_of
from maskllm.masks import difference, load_mask
from maskllm.patterns import Pattern
from maskllm.report import RunReport, sample_generations
from ray_jobs.run_folder import Baseline, RunFolder, Training

log = logging.getLogger(__name__)


def open_data(config: Config) -> data.Splits:
    seq_len = models.window_length(models.load_config(config), config.seq_len)
    return data.open_splits(config, models.load_tokenizer(config), seq_len)


def check_memory(config: Config) -> None:
    """Refuse a run that would not fit on GPUs like this one."""
    hf_config = models.load_config(config)
    memory = torch.cuda.get_device_properties(models.pick_device(config)).total_memory
    check_run(hf_config, config, models.window_length(hf_config, config.seq_len), memory)


def make_baseline(config: Config, with_sparsegpt: bool) -> Baseline:
    """Store the prior, and score it beside the dense model and, if it is wanted or free, SparseGPT."""
    splits, device = open_data(config), models.pick_device(config)
    judge = _Judge(config, splits.test)
    model = models.load_model(config)
    data.require_segments(model, splits.train)
    prior = None if config.prior in METHODS else load_mask(config.prior, model)
    if prior:
        check_prior(prior, model, config)
    judge.score("dense", model)

    notes: list[str] = []
    # SparseGPT picks the same mask with and without its update, so one pass can serve both rows.
    if with_sparsegpt or config.prior == "sparsegpt":
        model = models.load_model(config)
        pruned = oneshot.prune(
            model, splits.train, replace(config, method="sparsegpt", update_weights=True), device
        )
        judge.score("sparsegpt_update", model, generate=False)
        if config.prior == "sparsegpt":
            prior, notes = pruned.mask, pruned.notes
    if prior is None:
        model = models.load_model(config)
        pruned = oneshot.prune(
            model, splits.train, replace(config, method=config.prior, update_weights=False), device
        )
        prior, notes = pruned.mask, pruned.notes

    model = models.load_model(config)
    # A mask from a file may also cover layers that this run keeps dense.
    learned = [layer.name for layer in _selection(model, config).pruned]
    prior = replace(prior, entries={name: prior.entries[name] for name in learned}).bound_to(model)
    prior.apply(model)
    judge.score("prior", model)
    with RunFolder(config.out).prior.writing_file() as path:
        prior.save(path)
    return Baseline(perplexity=judge.perplexity, generations=judge.generations, notes=notes)


def finish(config: Config, baseline: Baseline, training: Training, given: Config, command: str) -> RunReport:
    """Score the learned mask, then write the model and the report. `given` has the user's own paths."""
    folder, splits = RunFolder(config.out), open_data(config)
    judge = _Judge(config, splits.test)
    model = models.load_model(replace(config, dtype="auto"))  # exports keep the model's own type
    if training.weights_changed:
        with safe_open(folder.weights.fetch(), "pt") as stored:
            for name in stored.keys():  # noqa: SIM118
                model.get_parameter(name).copy_(stored.get_tensor(name))
    mask = replace(load_mask(str(folder.mask)).bound_to(model, training.weights_changed), model=given.model)
    mask.apply(model)

    scored = models.load_model(config)  # in the type that the others were scored in
    for layer in mask.layers(model):
        scored.get_parameter(layer.name).data = layer.weight.data.to(scored.dtype)
    score = judge.score("learned", scored)
    selection = _selection(model, config)
    report = RunReport(
        model=given.model,
        data=list(given.data),
        pattern=str(mask.pattern),
        prior=given.prior,
        recipe=recipe_of(config).name,
        command=command,
        perplexity=baseline.perplexity | judge.perplexity,
        test_tokens=score.tokens,
        seq_len=splits.test.seq_len,
        steps=config.steps,
        best_step=training.best_step,
        tokens=training.tokens,
        seconds=training.seconds,
        workers=training.workers,
        gpus=training.gpus,
        device=training.device,
        parameters=model.num_parameters(),
        pruned_weights=sum(layer.weight.numel() for layer in mask.layers(model)),
        model_bytes=0,
        weights_changed=training.weights_changed,
        history=training.history,
        moved=difference(load_mask(str(folder.prior)), mask),
        dense_layers=selection.dense,
        generations=baseline.generations | judge.generations,
        notes=list(dict.fromkeys([*selection.notes(), *baseline.notes, *training.notes])),
    )
    with folder.mask.writing_file() as path:
        mask.save(path)
    with folder.model.writing_folder() as path:
        export_model(model, judge.tokenizer, mask, path, card=card_for(mask, "hf", report))
    report = replace(report, model_bytes=folder.model.size())
    with tempfile.TemporaryDirectory() as scratch:
        report.save(Path(scratch))
        for name in ("report.html", folder.report.name):  # the last marks the run as finished
            (folder.root / name).write_bytes(Path(scratch, name).read_bytes())
    return report


def _selection(model: PreTrainedModel, config: Config) -> Selection:
    return select_layers(model, Pattern.parse(config.pattern), config.keep_dense, config.prune_only)


class _Judge:
    """Scores models on the same test windows, and samples their text."""

    def __init__(self, config: Config, test: data.Samples) -> None:
        self.test, self.windows = test, config.eval_windows
        self.device, self.tokenizer = models.pick_device(config), models.load_tokenizer(config)
        self.perplexity: dict[str, float] = {}
        self.generations: dict[str, dict[str, str]] = {}

    def score(self, name: str, model: torch.nn.Module, generate: bool = True) -> Score:
        model.to(self.device)
        score = perplexity(model, self.test, self.windows)
        self.perplexity[name] = score.perplexity
        log.info("Test perplexity (%s): %.2f", name.replace("_", " with its "), score.perplexity)
        if generate:
            self.generations[name] = sample_generations(model, self.tokenizer)
        model.to("meta")  # the next model needs the room
        return score
