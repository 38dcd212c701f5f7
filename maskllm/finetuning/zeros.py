"""Holding a sparse model's zeros: in its gradients, after each optimizer step, and in adapters."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from maskllm.errors import UserError
from maskllm.finetuning.held_adapters import TIED, ZEROS, fills_zeros, hold_adapter, trained_module
from maskllm.masks import Mask, mask_of_model
from maskllm.model.adapters import (
    adapter_layers,
    inner_model,
    is_peft,
    merged,
    require_mergeable,
    tied_modules,
)
from maskllm.model.layers import prunable_layers
from maskllm.model.loading import require_dense, verify_loaded

_HELD = WeakIdKeyDictionary()  # parameter -> its Zeros, for as long as the parameter lives


class Zeros:
    """The pruned places of one weight. They follow the model from device to device."""

    def __init__(self, pruned: Tensor) -> None:
        self.pruned = pruned

    def __call__(self, tensor: Tensor) -> Tensor:
        return tensor.masked_fill(self.on(tensor.device), 0)

    def on(self, device: torch.device) -> Tensor:
        self.pruned = self.pruned.to(device)
        return self.pruned


def keep_sparse(model: Any) -> Mask:
    """Hold the zeros of a sparse `model` while you train it, and return its mask for `export`."""
    base = inner_model(model)
    require_dense(base.config)
    verify_loaded(base)
    require_mergeable(model)
    adapted = list(adapter_layers(base))
    with ExitStack() as undo:  # without its adapters, the model has the layer names that an export has
        for parent, name, adapter in adapted:
            undo.callback(setattr, parent, name, adapter)
            setattr(parent, name, trained_module(adapter))
        mask = mask_of_model(base, base.name_or_path or "The model")
        layers = mask.layers(base)
    for module in base.modules():
        if not is_peft(module):
            vars(module).setdefault(ZEROS, {})
    for module in tied_modules(base):
        vars(module)[TIED] = True
    for layer in layers:
        if not vars(layer.module)[ZEROS]:
            layer.module.register_forward_pre_hook(_hold)
        vars(layer.module)[ZEROS][layer.attribute] = Zeros(~mask[layer.name])
        _hold(layer.module)
    _watch_training()
    for parent, name, adapter in adapted:
        hold_adapter(parent, name, adapter)
    # The kept weights are about to change, so the mask is tied to none.
    entries = {name: replace(entry, probe=None) for name, entry in mask.entries.items()}
    return replace(mask, entries=entries, weights_changed=True)


def plain_model(model: Any) -> Any:
    """The transformers model in the user's own object, with its adapters merged and its files verified."""
    verify_loaded(inner_model(model))
    return merged(model)


def after_training(model: Any, mask: Mask) -> tuple[Any, Mask]:
    """What to export: the model with its adapters merged, and the mask tied to its fine-tuned weights."""
    adapters = [x for _, _, outer in adapter_layers(inner_model(model)) for x in outer.modules()]
    if any(map(fills_zeros, adapters)):
        raise UserError(
            "The adapter is not masked, so merging it would fill the model's zeros. Call maskllm.keep_sparse "
            "before you train it or, if you did, again after you load it."
        )
    model = plain_model(model)
    layers = [layer for layer in prunable_layers(model) if layer.name in mask]
    untied = all(entry.probe is None for entry in mask.entries.values())
    if not (adapters or mask.first_foreign_layer(model) or (untied and mask.weights_changed)):
        return model, mask
    filled = next((x for x in layers if x.weight[~mask[x.name].to(x.weight.device)].any()), None)
    if filled is None:
        return model, mask.bound_to(model, weights_changed=True)
    if untied:
        raise UserError(
            f"{filled.name} has lost its zeros. Call maskllm.keep_sparse on the very model that is trained "
            "or merged: a model that is loaded again needs its own call."
        )
    return model, mask  # another model's mask, which the export refuses


def _hold(module: nn.Module, *_: Any) -> None:
    """Runs before each forward pass too, since a trainer may unfreeze, copy or replace a weight."""
    if torch.compiler.is_compiling():
        return
    for attribute, zeros in getattr(module, ZEROS).items():
        weight = getattr(module, attribute)  # no parameter while an adapter stands in for it
        if isinstance(weight, nn.Parameter) and _HELD.get(weight) is not zeros and not weight.is_inference():
            frozen = not weight.requires_grad
            weight.requires_grad_(True).register_hook(zeros)  # the hook outlasts freezing
            if frozen:
                weight.requires_grad_(False)
            _HELD[weight] = zeros


@cache
def _watch_training() -> None:
    """The optimizer and the adapters may be made later, so only torch-wide hooks can see them."""
    register_optimizer_step_post_hook(_restore_zeros)
    register_module_module_registration_hook(hold_adapter)


@torch.no_grad()
def _restore_zeros(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A zero gradient is enough for Adam, but Muon and Shampoo mix the entries of a matrix."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if (zeros := _HELD.get(weight)) is not None and weight.shape == zeros.pruned.shape:
                weight.masked_fill_(zeros.on(weight.device), 0)
