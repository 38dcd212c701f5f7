"""The model work before and after the learning. Each function is one task, and none of them knows of Ray."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file

from maskllm import data, models
from maskllm.config import Config
from maskllm.evaluation import Score, perplexity
from maskllm.exports import export_model
from maskllm.exports.write import card_for
from maskllm.learning import Prior, apply_with_weights, check_run, make_prior
from maskllm.learning.prior import one_shot, select, with_usable_loss
from maskllm.learning.recipes import recipe_of
from maskllm.masks import difference, load_mask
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
    splits, model = open_data(config), models.load_model(config)
    data.require_segments(model, splits.train)
    judge = _Judge(config, splits.test)
    judge.score("dense")

    made = make_prior(model, splits, config)
    # SparseGPT picks the same mask with and without its update, so one pass can serve both rows.
    if config.prior == "sparsegpt":
        judge.score("sparsegpt_update", made, generate=False)
    elif with_sparsegpt:
        peer = one_shot(model, select(model, config, made.mask), splits, config, "sparsegpt")
        judge.score("sparsegpt_update", peer, generate=False)

    prior = made.for_run(model, config)
    judge.score("prior", prior)
    RunFolder(config.out).save_prior(prior)
    notes = list(prior.notes)
    if prior.weights:
        notes.append(
            "The prior came with changed weights. It was scored with them, and they were trained on."
        )
    if with_usable_loss(model, prior.mask, config).loss != config.loss:
        notes.append("--model is pruned already and cannot teach, so the loss is the text's next token.")
    for note in notes:
        log.info(note)
    return Baseline(perplexity=judge.perplexity, generations=judge.generations, notes=notes)


def finish(config: Config, baseline: Baseline, training: Training, given: Config, command: str) -> RunReport:
    """Score the learned mask, then write the model and the report. `given` has the user's own paths."""
    folder, splits = RunFolder(config.out), open_data(config)
    judge = _Judge(config, splits.test)
    model = models.load_model(replace(config, dtype="auto"))  # exports keep the model's own type
    prior = load_mask(str(folder.prior))
    selection = select(model, config, prior)
    weights = load_file(folder.weights.fetch()) if training.weights_changed else {}
    mask = replace(load_mask(str(folder.mask)), model=given.model)
    apply_with_weights(model, mask, weights)
    score = judge.score("learned", Prior(mask, weights))
    report = RunReport(
        model=given.model,
        data=list(given.data),
        pattern=str(mask.pattern),
        prior=given.mask or given.prior,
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
        moved=difference(prior, mask),
        dense_layers=selection.dense,
        generations=baseline.generations | judge.generations,
        notes=list(dict.fromkeys([*baseline.notes, *training.notes])),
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


class _Judge:
    """Scores the model under several masks on the same test windows, and samples its text."""

    def __init__(self, config: Config, test: data.Samples) -> None:
        self.config, self.test, self.tokenizer = config, test, models.load_tokenizer(config)
        self.perplexity: dict[str, float] = {}
        self.generations: dict[str, dict[str, str]] = {}

    def score(self, name: str, sparse: Prior | None = None, generate: bool = True) -> Score:
        model = models.load_model(self.config)
        torch.nn.Module.to(model, models.pick_device(self.config))
        if sparse:
            apply_with_weights(model, sparse.mask, sparse.weights)
        score = perplexity(model, self.test, self.config.eval_windows)
        self.perplexity[name] = score.perplexity
        log.info("Test perplexity (%s): %.2f", name.replace("_", " with its "), score.perplexity)
        if generate:
            self.generations[name] = sample_generations(model, self.tokenizer)
        torch.nn.Module.to(model, "meta")  # the next model needs the room
        return score
