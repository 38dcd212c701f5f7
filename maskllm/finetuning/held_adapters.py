"""Adapters on a model whose zeros are held: each is masked as it is added, or refused before training."""

import copy
from typing import Any

from torch import nn

from maskllm.masks.formats.assembler import nonzero_if_pruned
from maskllm.model.adapters import cannot_merge, is_peft, require_mergeable, untie

ZEROS = "pruned_places"  # on each module of a held model: its pruned weights' names, and their Zeros
TIED = "shares_its_table"


def hold_adapter(parent: nn.Module, name: str, child: Any) -> None:
    """Mask an adapter that is put into a held model, or refuse one that no export could hold."""
    if is_peft(parent) and name == "base_model" and ZEROS in vars(child):  # with no tuner between them
        raise cannot_merge("A learned prompt")
    if not (is_peft(child) and any(ZEROS in vars(module) for module in child.modules())):
        return
    require_mergeable(child)
    if ZEROS in vars(parent) or "base_layer" in dict(child.named_children()):
        trained_module(child)
        for layer in child.modules():
            if "base_layer" in dict(layer.named_children()):
                _hold_layer(layer, name)


def _hold_layer(layer: Any, name: str) -> None:
    from peft.tuners.lora import LoraLayer  # peft is slow to import

    from maskllm.model.sparse_lora import adapted_attribute, make_sparse

    own = vars(base := layer.get_base_layer())
    is_lora = isinstance(layer, LoraLayer)
    if is_lora and any(layer.lora_bias.values()) and getattr(base, "bias", None) is None:
        raise cannot_merge(f"The adapter of {name}", "the layer has no bias for its lora_bias")
    if is_lora and own.pop(TIED, False):
        untie(base)  # or PEFT's own merge would change the embeddings and the head alike
    if zeros := own.get(ZEROS, {}).get(adapted_attribute(layer)):
        make_sparse(layer, name, zeros)
    elif (not is_lora or layer.lora_variant) and not any(weight.is_meta for weight in layer.parameters()):
        try:
            copy.deepcopy(layer).merge()
        except (ValueError, RuntimeError) as error:
            raise cannot_merge(f"The adapter of {name}", str(error) or "PEFT has no merge for it") from error


def fills_zeros(layer: Any) -> bool:
    """Whether this is an adapter of a sparse layer that `keep_sparse` has not seen."""
    if "base_layer" not in dict(layer.named_children()) or layer.disable_adapters:
        return False
    from maskllm.model.sparse_lora import MaskedUpdate, adapted_attribute

    weight = getattr(base := layer.get_base_layer(), adapted_attribute(layer), None)
    if isinstance(layer, MaskedUpdate) or isinstance(base, nn.Embedding) or weight is None or weight.ndim < 2:
        return False
    return not nonzero_if_pruned(weight).all()


def trained_module(adapter: Any) -> Any:
    """The module that an export has in place of PEFT's `adapter`."""
    parts = dict(adapter.named_children())
    if "modules_to_save" in parts:  # whole copies, of which the active one is trained
        copies = parts["modules_to_save"]
        return next((copies[x] for x in adapter.active_adapters if x in copies), adapter.original_module)
    if not parts.keys() & {"base_layer", "token_adapter"}:
        raise cannot_merge(type(adapter).__name__)
    return parts.get("token_adapter", adapter).get_base_layer()
