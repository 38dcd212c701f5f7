"""Rounding with error feedback (GPTQ; Frantar et al., 2022): later weights make up for each rounding error.

The results lie on the format's own grid, so packing them afterwards changes nothing.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maskllm.data import Samples
from maskllm.io.progress import progress_bar
from maskllm.masks import Mask
from maskllm.model.layers import decoder_blocks
from maskllm.model.replay import Workspace, calibration_replay
from maskllm.model.weight_format import INT4_GROUP, WeightFormat
from maskllm.oneshot.sparsegpt import factorize
from maskllm.oneshot.statistics import collect
from maskllm.packed.choice import LayerFormats

WINDOWS = 128
DAMPING = 0.01


class Calibration(NamedTuple):
    samples: Samples
    device: torch.device


@torch.no_grad()
def round_with_feedback(model: Any, choice: LayerFormats, mask: Mask, calibration: Calibration) -> None:
    """Round the layers in place. Each block is calibrated on what the rounded ones before it put out."""
    formats = choice.formats
    layers = [layer for layer in (*choice.sparse, *choice.dense) if formats[layer.name].rounds]
    if not layers:
        return
    samples, device = calibration
    workspace = Workspace.of(layers[0].weight.dtype, device)
    replay = calibration_replay(model, samples, WINDOWS, workspace)
    blocks = decoder_blocks(model)[: max(layer.block for layer in layers) + 1]
    for index, block in enumerate(progress_bar(blocks, desc="Rounding", unit="block")):
        own, readers = [layer for layer in layers if layer.block == index], defaultdict[Any, list[Any]](list)
        with workspace.scratch_copy(block):
            moments = collect(replay, index, own, full=True) if own else {}
            for layer in own:
                keep = mask[layer.name] if layer.name in mask else torch.ones_like(layer.weight).bool()
                weights, keeps = (layer.matrices(x).unbind() for x in (layer.weight, keep))
                for expert, (weight, keep) in enumerate(zip(weights, keeps, strict=True)):
                    if seen := moments.get((layer.name, expert)):
                        readers[seen, formats[layer.name]].append((weight, keep))
                    else:  # no token reached it
                        weight.copy_(formats[layer.name].round(weight))
            for (seen, format), siblings in readers.items():  # q, k and v, say, are rounded as one matrix
                weights, keeps = zip(*siblings, strict=True)
                keep = torch.cat([part.to(device) for part in keeps])
                rounded = round_matrix(torch.cat(weights).float(), keep, seen.hessian(), format)
                for weight, part in zip(weights, rounded.split([len(w) for w in weights]), strict=True):
                    weight.copy_(part)
            replay.advance(index)
            results = [layer.weight.data for layer in own]
        for layer, result in zip(own, results, strict=True):
            layer.weight.copy_(result)


def round_matrix(weight: Tensor, keep: Tensor, hessian: Tensor, format: WeightFormat) -> Tensor:
    """Round a float32 [rows, inputs] weight. No row ends with a larger output error than plain rounding's."""
    nearest = format.round(weight)
    if not hessian.diagonal().any() or not (factor := factorize(hessian, DAMPING)):
        return nearest
    # Transposed, so that each step reads and writes a whole row.
    left, kept = weight.T.contiguous(), keep.T.contiguous()
    rounded, scales = torch.empty_like(left), format.scales(weight)[:, 0]
    for start in range(0, len(left), INT4_GROUP):
        now, later = slice(start, start + INT4_GROUP), slice(start + INT4_GROUP, None)
        block, free, spread = left[now], kept[now].float(), factor.spread[now, now]
        fixed = torch.zeros_like(block)
        if format.group:
            # The weight that sets a group's scale keeps its code, so that packing finds the same scale.
            scales = format.scales((block * free).T)[:, 0]
            codes = format.codes(block * free / scales)
            peak = codes.argmin(0, keepdim=True)
            fixed.scatter_(0, peak, codes.gather(0, peak) * scales)
            free.scatter_(0, peak, 0)
        steps = free * scales
        for i, column in enumerate(block):
            torch.addcmul(fixed[i], format.codes(column / scales), steps[i], out=rounded[start + i])
            column -= rounded[start + i]
            block.addr_(spread[i], column.clone(), alpha=-1)
        left[later].addmm_(factor.spread[now, later].T, block, alpha=-1)

    def output_error(candidate: Tensor) -> Tensor:
        error = candidate - weight
        return (error @ hessian * error).sum(1, keepdim=True)

    return torch.where(output_error(rounded.T) < output_error(nearest), rounded.T, nearest)
