"""The walk over a model's blocks that all one-shot methods share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from maskllm.config.prune import PruneOptions
from maskllm.data import Samples
from maskllm.errors import UserError
from maskllm.io.progress import progress_bar
from maskllm.masks import Mask
from maskllm.model import host
from maskllm.model.layers import Layer, Selection, decoder_blocks, select_layers
from maskllm.model.patterns import parse_pattern
from maskllm.model.replay import Workspace, calibration_replay
from maskllm.oneshot.block import Solution, solve_block
from maskllm.oneshot.statistics import collect


@dataclass(frozen=True)
class Pruned:
    mask: Mask
    notes: list[str]


def needs_data(method: str) -> bool:
    return method != "magnitude"


def check(model: PreTrainedModel, options: PruneOptions) -> Selection:
    """Check the options and select the layers. It reads no weights, so a meta model will do."""
    if options.update_weights and options.method != "sparsegpt":
        raise UserError(f"{options.method} cannot update weights. Drop --update-weights, or use sparsegpt.")
    return select_layers(model, parse_pattern(options.pattern), options.keep_dense, options.prune_only)


@torch.no_grad()
def prune(
    model: PreTrainedModel,
    samples: Samples | None,
    options: PruneOptions,
    device: torch.device,
    dtype: torch.dtype | None = None,
    selection: Selection | None = None,
) -> Pruned:
    """Prune `model` in place. It stays where it is; one block at a time is computed on `device`, in `dtype`.

    SparseGPT picks the same mask whether or not its update is kept.
    """

    host.make_writable(model)

    def keep(solution: Solution) -> Tensor:
        weight = solution.layer.weight
        if options.update_weights:
            return weight.copy_(solution.weight)
        return weight.copy_(weight.to(device).masked_fill(~solution.keep, 0))

    return solve(model, selection or check(model, options), samples, options, device, keep, dtype)


def solve(
    model: PreTrainedModel,
    selection: Selection,
    samples: Samples | None,
    options: PruneOptions,
    device: torch.device,
    keep: Callable[[Solution], Tensor],
    dtype: torch.dtype | None = None,
) -> Pruned:
    """Make the mask. `keep` stores each layer's result, and returns the weight that the mask belongs to."""
    pattern = parse_pattern(options.pattern)
    mask = Mask(pattern, options.method, str(model.name_or_path), weights_changed=options.update_weights)
    notes = selection.notes()
    if not (pattern and pattern.accelerated):
        notes.append(f"No kernel speeds up {pattern or 'unstructured'} sparsity: it runs at dense speed.")
    if samples is not None and needs_data(options.method) and len(samples) < options.calibration_samples:
        notes.append(f"The text gave {len(samples)} of {options.calibration_samples} calibration windows.")
    for solution in solve_layers(model, selection.pruned, samples, options, device, dtype):
        mask.add(solution.layer, solution.keep, keep(solution))
        notes += solution.notes()
    return Pruned(mask, notes)


@torch.no_grad()
def solve_layers(
    model: PreTrainedModel,
    layers: list[Layer],
    samples: Samples | None,
    options: PruneOptions,
    device: torch.device,
    dtype: torch.dtype | None = None,
    cumulative: bool = True,
) -> Iterator[Solution]:
    """Solve each layer, and leave the model as it is.

    A block is calibrated on what the pruned blocks before it put out or, unless `cumulative`, the dense ones.
    """
    workspace = Workspace.of(layers[0].weight.dtype, device, dtype)
    replay = None
    if needs_data(options.method):
        assert samples is not None  # callers refuse a method without text before they load the model
        replay = calibration_replay(model, samples, options.calibration_samples, workspace)
    blocks = decoder_blocks(model)[: layers[-1].block + 1]
    for index, block in enumerate(progress_bar(blocks, desc=options.method, unit="block")):
        own = [layer for layer in layers if layer.block == index]
        host.read_ahead(blocks[min(index + 1, len(blocks) - 1)])
        with workspace.scratch_copy(block):
            moments = collect(replay, index, own, options.method == "sparsegpt") if replay and own else {}
            solutions = solve_block(own, moments, options, workspace)
            del moments
            if replay:
                for solution in solutions if cumulative else []:
                    solution.layer.weight.copy_(solution.weight)
                replay.advance(index)
        yield from solutions
