"""The stages before and after learning: the baselines, then the learned mask's score, export and report."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path

from safetensors.torch import load_file

from maskllm.config.file import command_line
from maskllm.config.prune import METHODS
from maskllm.config.run import RunOptions
from maskllm.evaluation import perplexity
from maskllm.evaluation.for_run import RunComparison
from maskllm.exports import export_model
from maskllm.exports.pack import packed_layers
from maskllm.exports.write import card_for
from maskllm.learning import Prior, apply_with_weights, make_prior
from maskllm.learning.prior import layers_to_prune, one_shot_prior, usable_loss
from maskllm.learning.recipes import recipe_of
from maskllm.masks import difference, load_mask
from maskllm.model import loading
from maskllm.model.placement import placed
from maskllm.model.weight_format import WEIGHT_FORMATS, weight_format
from maskllm.pipeline.folder import Baseline, Training
from maskllm.pipeline.inputs import RunInputs
from maskllm.pipeline.results import Results
from maskllm.report import RunReport, save_report

log = logging.getLogger(__name__)


def make_baseline(inputs: RunInputs) -> Baseline:
    """Store the prior, and score it beside the dense model and, if it is wanted or free, SparseGPT."""
    run, splits = inputs.run, inputs.splits
    config, model = run.config, run.loaded.computing_model()
    if config.prior in METHODS:
        usable_loss(model, None, config)  # a cluster's head could not look at the weights
    scores = {}

    def score(name: str, sparse: Prior | None = None) -> None:
        with placed(model, loading.pick_device(config)):
            if sparse:
                apply_with_weights(model, sparse.mask, sparse.weights)
            scores[name] = perplexity(model, splits.test, config.eval_windows).perplexity
        log.info("Test perplexity (%s): %.2f", name.replace("_", " with its "), scores[name])

    score("dense")

    made = make_prior(model, splits, config)
    # SparseGPT picks the same mask with and without its update, so one pass can serve both rows.
    if config.prior == "sparsegpt":
        score("sparsegpt_update", made)
    elif run.name == "run":
        peer = one_shot_prior(model, layers_to_prune(model, config, made.mask), splits, config, "sparsegpt")
        score("sparsegpt_update", peer)

    prior = made.for_run(model, config)
    score("prior", prior)
    run.folder.save_prior(prior)
    notes = list(prior.notes)
    if prior.weights:
        notes.append(
            "The prior came with changed weights. It was scored with them, and they were trained on."
        )
    if config.loss != recipe_of(run.given).loss:
        notes.append("--model is pruned already and cannot teach, so the loss is the text's next token.")
    for note in notes:
        log.info(note)
    return Baseline(perplexity=scores, notes=notes)


def finish(inputs: RunInputs, baseline: Baseline, training: Training, source: Results) -> RunReport:
    """Score the learned mask, then write the model, in its own dtype, and the report."""
    run = inputs.run
    config, given, folder, model = run.config, run.given, run.folder.staged, run.loaded.model
    prior = load_mask(str(run.folder.prior))
    selection = layers_to_prune(model, config, prior)
    weights = load_file(source.weights.fetch()) if training.weights_changed else {}
    mask = replace(load_mask(str(source.mask)), model=given.model)
    evidence = _gather_evidence(inputs, Prior(mask, weights))
    found = evidence.report_fields()
    learned = next(choice for choice in found["choices"] if choice.is_sparse)
    notes = [*baseline.notes, *training.notes, *evidence.warnings()]
    apply_with_weights(model, mask, weights)
    report = RunReport(
        **vars(replace(training, notes=list(dict.fromkeys(notes)))),
        **found,
        model=given.model,
        data=list(given.data),
        pattern=str(mask.pattern),
        prior=given.mask or given.prior,
        recipe=run.recipe.name,
        command=command_line(run.name, given.section(RunOptions, address="")),
        perplexity=baseline.perplexity | {"learned": learned.perplexity},
        seq_len=inputs.splits.test.seq_len,
        steps=config.steps,
        parameters=model.num_parameters(),
        pruned_weights=sum(layer.weight.numel() for layer in mask.layers(model)),
        model_bytes=0,
        moved=difference(prior, mask),
        dense_layers=selection.dense,
    )
    with folder.mask.writing_file() as path:
        mask.save(path)
    with folder.model.writing_folder() as path:
        export_model(model, run.loaded.tokenizer, mask, path, card=card_for(mask, "hf", report))
    report = replace(report, model_bytes=folder.model.size())
    with tempfile.TemporaryDirectory() as scratch:
        save_report(report, Path(scratch))
        for file in sorted(Path(scratch).iterdir(), key=lambda file: file.name == folder.report.name):
            (folder.root / file.name).write_bytes(file.read_bytes())
    return report


def _gather_evidence(inputs: RunInputs, learned: Prior) -> RunComparison:
    """Score the dense model, its quantised forms and the sparse one, and let two of them write replies."""
    config, model, mask = inputs.run.config, inputs.run.loaded.computing_model(), learned.mask
    evidence = RunComparison(inputs.splits.test, config.eval_windows, inputs.run.loaded.tokenizer)
    packed = packed_layers(model, mask)
    # Weights that were learned for one rounding are not meant for another.
    format = weight_format(config.format)
    with placed(model, loading.pick_device(config)):
        evidence.add_dense(model)
        apply_with_weights(model, mask, learned.weights)
        evidence.add_sparse(model, packed, [format] if format.rounds else list(WEIGHT_FORMATS.values()))
    return evidence
