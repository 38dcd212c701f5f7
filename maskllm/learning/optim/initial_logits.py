"""The logits at step 0: higher for the weights that the prior keeps, plus saliency or else noise."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from maskllm.kernels.mask_step.noise import Stream, uniform
from maskllm.kernels.mask_step.state import MaskState, chunks
from maskllm.learning.parallel.flat_weights import FlatWeights, ModelWeight
from maskllm.learning.recipes import Recipe

LOGIT_SPREAD = 0.01  # the unit of the prior's strength and of saliency; the noise of a pattern's logit
MOST_SALIENT = 20  # times its row's mean. More would not fit int16 logits, and such a weight stays anyway.
LEARNED_TRUST = 1.5  # a learned prior is better than a one-shot one, but was made on other text


@dataclass(frozen=True)
class StartingPoint:
    prior: Tensor  # the owned groups' patterns
    inputs: Mapping[str, Tensor]  # `oneshot.input_sizes`; of a weight that is missing, all count the same
    firm: bool  # saliency may not overrule the prior, whose weights were fitted to its mask
    learned: bool = False


def set_logits(masks: MaskState, flat: FlatWeights, recipe: Recipe, seed: int, start: StartingPoint) -> None:
    if recipe.saliency:
        _from_saliency(masks, flat, recipe, start)
    else:
        _from_noise(masks, recipe, seed, start.prior)
    for span in flat.layout.padding():
        masks.logits[span] = 0


def _from_saliency(masks: MaskState, flat: FlatWeights, recipe: Recipe, start: StartingPoint) -> None:
    """Close calls start near a tie and so flip first. With equal margins, noise would choose what flips."""
    table = masks.pattern.table().to(masks.logits.device)
    weights = {weight.layer.name: weight for weight in flat.weights}
    strength = recipe.prior_strength * (LEARNED_TRUST if start.learned and not start.firm else 1)
    for piece in flat.layout.pieces:
        name = piece.shard.name
        whole = _saliency_factors(weights[name], start.inputs.get(name), table.device)
        factors = flat.groups_of(piece, whole)
        parts = (masks.logits[piece.span], masks.weights[piece.span], factors, start.prior[piece.span])
        for out, values, factor, chosen in flat.chunks(*parts):
            kept = table[chosen.to(table.device).int()]
            logits = recipe.saliency * (values.abs() * factor).clamp_(max=MOST_SALIENT)
            lead = torch.full_like(logits[:, :1], strength)
            if start.firm:
                rival, weakest = logits.where(~kept, 0).amax(1), logits.where(kept, math.inf).amin(1)
                lead += (rival - weakest).clamp_(min=0)[:, None]
            logits += kept * lead
            logits -= logits.mean(1, keepdim=True)
            _store(logits @ table.float().T if masks.per_pattern else logits, out, masks.unit)


def _saliency_factors(weight: ModelWeight, inputs: Tensor | None, device: torch.device) -> Tensor:
    """Times |weight| this is Wanda's score over its row's mean, which no scale of the model changes."""
    sizes = weight.layer.inputs_last(weight.original).to(device, torch.float32, copy=True).abs_()
    columns = torch.ones(weight.layer.inputs) if inputs is None else inputs
    columns = columns.to(device).unsqueeze(-2)
    means = sizes.mul_(columns).mean(-1, keepdim=True)
    return weight.layer.inputs_last(columns / means.where(means > 0, math.inf))


def _from_noise(masks: MaskState, recipe: Recipe, seed: int, prior: Tensor) -> None:
    pattern = masks.pattern
    table = pattern.table().to(masks.logits.device, torch.float32)
    lean_to = table - pattern.kept / pattern.group
    lean_to = recipe.prior_strength * (lean_to @ table.T if masks.per_pattern else lean_to)
    spread = 1 if masks.per_pattern else 1 / math.sqrt(pattern.kept)
    done = 0
    for part in chunks(masks):
        draws = uniform(part.tiles, seed, 0, Stream.START, part.logits.shape[1]).T
        normal = (2 * draws - 1).erfinv_() * (math.sqrt(2) * spread)
        chosen = prior[done : done + len(normal)].to(normal.device).int()
        _store(normal + lean_to[chosen], part.logits, masks.unit)
        done += len(normal)


def _store(logits: Tensor, out: Tensor, unit: float) -> None:
    logits = logits * (LOGIT_SPREAD / unit)
    out.copy_(logits if out.is_floating_point() else logits.clamp(-1 / unit, 1 / unit).round())
