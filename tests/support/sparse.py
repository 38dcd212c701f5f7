"""Random 2:4 masks for matrices and models."""

import torch

from maskllm.masks import Mask
from maskllm.model.layers import select_layers
from maskllm.model.patterns import Pattern

TWO_FOUR = Pattern(2, 4)


def random_keep(rows, columns, device="cpu"):
    choice = torch.randint(6, (rows, columns // 4), device=device)
    return TWO_FOUR.table().to(device)[choice].view(rows, columns)


def random_mask(model, keep_dense=()):
    mask = Mask(TWO_FOUR, "random", "tiny")
    for layer in select_layers(model, TWO_FOUR, keep_dense).pruned:
        keep = torch.empty_like(layer.weight, dtype=torch.bool)
        view = layer.inputs_last(keep)
        view.copy_(random_keep(view[..., 0].numel(), view.shape[-1]).view(view.shape))
        mask.add(layer, keep)
    return mask
