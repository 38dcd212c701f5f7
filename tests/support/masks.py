"""Masks of any pattern for tiny models, and other tools' files for them."""

import numpy as np
import torch

from maskllm.masks import Mask
from maskllm.model.layers import select_layers
from maskllm.model.patterns import parse_pattern


def make_mask(model, pattern="2:4", seed=0, keep_dense=()):
    pattern = parse_pattern(pattern)
    mask, generator = Mask(pattern, "random", "tiny"), torch.Generator().manual_seed(seed)
    for layer in select_layers(model, pattern, keep_dense).pruned:
        scores = layer.inputs_last(torch.rand(layer.weight.shape, generator=generator))
        mask.add(layer, layer.inputs_last(pattern.top(scores) if pattern else scores > 0.5))
    return mask


def save_npz(mask, path):
    np.savez_compressed(path, **{f"{name}.mask": np.packbits(mask[name].numpy()) for name in mask.names})
    return path


def save_pt(mask, path):
    torch.save({f"{name}.mask": mask[name].float() for name in mask.names}, path)
    return path


def save_native(mask, path):
    mask.save(path)
    return path


WRITERS = {"mask.safetensors": save_native, "mask.npz": save_npz, "mask.pt": save_pt}


def same_bits(a, b):
    return sorted(a.names) == sorted(b.names) and all(torch.equal(a[name], b[name]) for name in a.names)
