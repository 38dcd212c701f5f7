"""The stages before and after learning: the baselines, then the learned mask's score, export and report."""

import logging
from dataclasses import replace

from safetensors.torch import load_file
from torch import Tensor

from maskllm.config.file import command_line
from maskllm.config.prune import METHODS
from maskllm.config.run import RunOptions
from maskllm.data import Splits
from maskllm.evaluation.for_run import RunComparison
from maskllm.evaluation.in_memory import perplexity
from maskllm.evaluation.learned import record_learned
from maskllm.exports.pack import choices_to_score
from maskllm.exports.write import export_model
from maskllm.learning import Prior, make_prior
from maskllm.learning.prior import layers_to_prune, one_shot_prior, usable_loss
from maskllm.learning.recipes import recipe_of
from maskllm.masks import Mask, difference, load_mask
from maskllm.masks.load import apply_with_weights, changed_weights
from maskllm.model import loading
from maskllm.model.host import make_writable
from maskllm.model.placement import placed
from maskllm.pipeline.folder import Baseline, Training
from maskllm.pipeline.inputs import Run, RunInputs
from maskllm.pipeline.results import Results
from maskllm.pipeline.served_speeds import with_speeds
from maskllm.report.page import save_report
from maskllm.report.run import RunReport

log = logging.getLogger(__name__)


def make_baseline(inputs: RunInputs) -> Baseline:
    """Store the prior, and score it and, if it is wanted or free, SparseGPT."""
    run, splits = inputs.run, inputs.splits
    config, model = run.config, run.loaded.computing_model()
    if config.prior in METHODS:
        usable_loss(model, None, config)  # a cluster's head could not look at the weights
    scores = {}

    def score(name: str, sparse: Prior) -> None:
        with placed(model, loading.pick_device(config)):
            apply_with_weights(model, sparse.mask, sparse.weights)
            scores[name] = perplexity(model, splits.test, config.eval_windows).perplexity
        log.info("Test perplexity (%s): %.2f", name.replace("_", " with its "), scores[name])

    made = make_prior(model, splits, config)
    # SparseGPT picks the same mask with and without its update, so one pass can serve both rows.
    if config.prior == "sparsegpt":
        score("sparsegpt_update", made)
    elif run.name == "run":
        peer = one_shot_prior(model, layers_to_prune(model, config, made.mask), splits, config, "sparsegpt")
        score("sparsegpt_update", peer)

    prior = made.for_run(model, config)
    if prior is made and config.prior == "sparsegpt":
        scores["prior"] = scores["sparsegpt_update"]
    else:
        score("prior", prior)
    run.folder.save_prior(prior)
    notes = list(prior.notes)
    if prior.weights:
        notes.append(
            "The prior came with changed weights. It was scored with them, and learning starts from them."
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
    comparison, mask, weights = compare(run, inputs.splits, source)
    head = "It was judged with a 16-bit head. Judge the export's with `maskllm eval`."
    decision = comparison.decide(taught=config.loss != "distill", doubts=[head] * config.fp8_head)
    dense, learned = (row.figures.values["perplexity"] for row in (comparison.dense, comparison.sparse))
    notes = [*comparison.warnings(), *baseline.notes, *training.notes]
    for name, lines in comparison.private_files(decision).items():
        (folder.root / name).write_bytes(lines)
    make_writable(model)
    apply_with_weights(model, mask, weights)
    report = RunReport(
        **{name: value for name, value in vars(training).items() if name not in ("notes", "standing")},
        **comparison.report_fields(),
        notes=list(dict.fromkeys(notes)),
        decision=decision,
        run_id=record_learned(inputs.splits.learned(), folder.root, run.folder.root),
        weights_trained=config.update_weights,
        model=config.model,
        folders=run.folders,
        data=list(given.data),
        pattern=str(mask.pattern),
        prior=given.mask or given.prior,
        recipe=run.recipe.name,
        command=command_line(run.name, given.section(RunOptions, address="")),
        perplexity={"dense": dense, **baseline.perplexity, "learned": learned},
        seq_len=inputs.splits.test.seq_len,
        steps=config.steps,
        parameters=model.num_parameters(),
        pruned_weights=sum(layer.weight.numel() for layer in mask.layers(model)),
        model_bytes=0,
        moved=difference(prior, mask),
        dense_layers=selection.dense,
    )
    report = with_speeds(report, comparison, model, mask.layers(model))
    mask.save(folder.mask)
    with folder.model.writing_folder() as path:
        export_model(model, run.loaded.tokenizer, mask, path, report=report)
    report = replace(report, model_bytes=folder.model.size())
    save_report(report, folder.root)
    return report


def compare(run: Run, splits: Splits, source: Results) -> tuple[RunComparison, Mask, dict[str, Tensor]]:
    """Score the dense model, its quantised forms and the learned one, and let two of them write replies."""
    config, model = run.config, run.loaded.computing_model()
    mask = replace(load_mask(str(source.mask)), model=config.model)
    if source.weights.exists():
        weights = load_file(source.weights.fetch())
    else:  # a finished run that is judged again has them in its model
        weights = changed_weights(str(source.root), mask, run.loaded.model)
    comparison = RunComparison(config, splits, run.loaded.tokenizer)
    exports = choices_to_score(model, mask, config)
    with placed(model, loading.pick_device(config)):
        comparison.add_dense(model)
        apply_with_weights(model, mask, weights)
        comparison.add_sparse(model, exports)
    return comparison, mask, weights
