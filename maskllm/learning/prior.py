"""Where a run starts: a mask, and perhaps the changed weights that go with it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from torch import Tensor

from maskllm import oneshot
from maskllm.config.learn import LearnOptions
from maskllm.config.prune import METHODS, PruneOptions
from maskllm.data import Splits
from maskllm.errors import UserError
from maskllm.learning.optim.embeddings import embedding_layers
from maskllm.learning.plan import learnable, learned_pattern
from maskllm.learning.recipes import recipe_of
from maskllm.masks import Mask, changed_weights, load_mask
from maskllm.model import host
from maskllm.model.layers import Layer, Selection
from maskllm.model.loading import pick_device
from maskllm.oneshot import sparsity_budget
from maskllm.oneshot.block import Solution

L = TypeVar("L", bound=LearnOptions)


@dataclass(frozen=True)
class Prior:
    mask: Mask
    weights: Mapping[str, Tensor] = field(default_factory=dict)  # by name; none where they are the model's
    notes: list[str] = field(default_factory=list)

    def for_run(self, model: Any, options: LearnOptions) -> "Prior":
        """Without the weights, unless the run trains on from them."""
        # SparseGPT's update makes up for one hard mask, and a soft one with random logits starts far from it.
        recipe = recipe_of(options)
        suits = options.prior != "sparsegpt" or recipe.hard or recipe.saliency
        if self.weights and options.update_weights and suits:
            return self
        return Prior(self.mask.bound_to(model), notes=self.notes)


def expand_mask_option(options: L) -> L:
    """`--mask FILE` is short for `--prior FILE --recipe fixed`."""
    if not options.mask:
        return options
    if not options.update_weights:
        raise UserError(
            "--mask holds the mask fixed, which leaves only the weights to train. Add --update-weights, or "
            "use --prior to go on learning that mask."
        )
    if options.prior != LearnOptions.prior or options.recipe not in ("auto", "fixed"):
        raise UserError("--mask holds the mask fixed. Drop --prior and --recipe, or else --mask.")
    return replace(options, mask="", prior=options.mask, recipe="fixed")


def layers_to_prune(model: Any, options: LearnOptions, prior: Mask | None) -> Selection:
    """The layers that a run prunes; those that its prior leaves dense stay so. A misfit prior is refused."""
    selection = learnable(model, options)
    if prior is None:
        return selection
    covered = {layer.name for layer in prior.layers(model)}
    if prior.pattern not in (None, learned_pattern(options)):
        raise UserError(
            f"The prior is {prior.pattern}, not {options.pattern}. Add --pattern {prior.pattern}."
        )
    if prior.pattern is None and options.recipe == "fixed":
        raise UserError(
            f"The mask is unstructured, so it cannot be held as {options.pattern}. Give it as --prior, which "
            "starts from the nearest pattern in each group."
        )
    by_budget = options.sparsity and options.prior in METHODS
    selection = selection.only(covered, sparsity_budget.REASON if by_budget else "dense in the prior")
    if not selection.pruned:
        raise UserError("The prior masks none of the layers to prune. Check --keep-dense and --prune-only.")
    return selection


def make_prior(model: Any, splits: Splits, options: LearnOptions, given: Mask | None = None) -> Prior:
    """The prior that `options` name, or `given`, on the layers to prune. The model is left as it is."""
    weights: Mapping[str, Tensor] = {}
    if given is None and options.prior not in METHODS:
        given = load_mask(options.prior, model)
        weights = changed_weights(options.prior, given, model) if options.update_weights else {}
    method = options.prior if given is None else "sparsegpt"
    selection = sparsity_budget.within_budget(
        model,
        layers_to_prune(model, options, given),
        splits,
        options.section(PruneOptions, method=method, update_weights=False),
        pick_device(options),
    )
    if given is None:
        return one_shot_prior(model, selection, splits, options, method)
    names = [layer.name for layer in selection.pruned]
    mask = replace(given, entries={name: given.entries[name] for name in names})
    if recipe_of(options).embedding_learning_rate:
        names += [layer.name for layer in embedding_layers(model, learned_pattern(options).group)]
    return Prior(mask, {name: weights[name] for name in names if name in weights}, selection.notes())


def one_shot_prior(
    model: Any, selection: Selection, splits: Splits, options: LearnOptions, method: str
) -> Prior:
    """A one-shot mask; SparseGPT's comes with its updated weights."""
    weights, update = {}, method == "sparsegpt"
    total_bytes = sum(layer.weight.nbytes for layer in selection.pruned)

    def keep(solution: Solution) -> Tensor:
        if not update:
            return solution.layer.weight
        weights[solution.layer.name] = host.kept(solution.weight.to(solution.layer.weight.dtype), total_bytes)
        return weights[solution.layer.name]

    settings = options.section(PruneOptions, method=method, update_weights=update)
    pruned = oneshot.solve(model, selection, splits.train, settings, pick_device(options), keep)
    return Prior(pruned.mask, weights, pruned.notes)


def usable_loss(model: Any, prior: Mask | None, options: LearnOptions) -> str:
    """A model that is pruned already has no dense weights to distil from, so it uses next-token loss."""

    def is_pruned(layer: Layer) -> bool:
        if prior:
            return not layer.weight.data.cpu()[~prior[layer.name]].any()
        return learned_pattern(options).holds(layer.inputs_last(layer.weight.data != 0))

    loss = recipe_of(options).loss
    if loss != "distill" or not all(map(is_pruned, layers_to_prune(model, options, prior).pruned)):
        return loss
    if options.loss:
        raise UserError(
            "--model is pruned already, so it has no dense weights to distil from. Give the dense original "
            "as --model and this one as --mask or --prior, or use --loss next-token."
        )
    return "next-token"
