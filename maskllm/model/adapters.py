"""Merging a PEFT adapter (a LoRA, say) into its base model, with a proof that the merge is right."""

import re
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from maskllm.errors import UserError
from maskllm.model.layers import bare_name

# How far a token's logits may move in a merge, relative to their size. Merging rounds 16-bit weights.
FLOAT32_TOLERANCE, TF32_TOLERANCE, HALF_TOLERANCE = 1e-3, 1e-2, 0.1


def is_peft(module: object) -> bool:
    """By its classes' names, since peft is slow to import."""
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def inner_model(model: nn.Module) -> Any:
    """The transformers model inside the wrappers of PEFT, torch.compile or DDP."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)


def adapter_layers(parent: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    """The outermost modules that PEFT has put in place of the model's own, with their parents and names."""
    for name, child in parent.named_children():
        yield from [(parent, name, child)] if is_peft(child) else adapter_layers(child)


def require_mergeable(model: nn.Module, what: str = "The model's adapter") -> None:
    """Refuse a kind of adapter that is more than a change of the model's weights."""
    kinds = ("is_prompt_learning", "is_adaption_prompt", "alora_invocation_tokens", "layer_replication")
    for module in model.modules():
        for config in getattr(module, "peft_config", {}).values():
            if any(getattr(config, key, None) for key in kinds) or config.peft_type == "XLORA":
                raise cannot_merge(what)


def cannot_merge(what: str, cause: object = "it is more than a change of weights") -> UserError:
    return UserError(f"{what} cannot be merged ({cause}). Use a plain LoRA, or its base model alone.")


@torch.no_grad()
def merged(model: nn.Module, what: str = "The model's adapter") -> Any:
    """The transformers model in `model`, with its active adapters, however added, merged in place."""
    base = inner_model(model)
    require_mergeable(model, what)
    if any(adapter_layers(base)):
        training = base.training
        _merge(base.eval(), what)
        base.train(training)
    return base


@torch.no_grad()
def merge_adapter(folder: str, bases: Iterable[Any]) -> Any:
    """Merge into the first of `bases` that the adapter fits. They are one model, in several classes."""
    import peft

    if peft.PeftConfig.from_pretrained(folder).is_prompt_learning:
        raise cannot_merge(f"The adapter {folder}")
    faults, tensors = [], peft.load_peft_weights(folder, device="cpu")
    for base in bases:
        _add_token_rows(base, tensors)
        with warnings.catch_warnings(action="ignore"):  # what peft warns of is checked here
            try:
                adapted = peft.PeftModel(base, peft.PeftConfig.from_pretrained(folder))
                _mask_as_trained(adapted, tensors)
                keys = adapted.load_adapter(folder, "default", torch_device="cpu")
            except (ValueError, RuntimeError, IndexError) as error:
                faults.append(" ".join(str(error).split())[:300].rstrip("."))
                continue
            if unused := [key for key in keys.unexpected_keys if not _holds(adapted, tensors.get(key))]:
                faults.append(f"the model has no place for its tensor {unused[0]}")
            elif keys.missing_keys:
                faults.append(f"it lacks the tensor {keys.missing_keys[0]}")
            else:
                return merged(adapted, f"The adapter {folder}")
    raise UserError(
        f"The adapter {folder} does not fit its base model: {faults[0]}. Check base_model_name_or_path in "
        "adapter_config.json, or merge it yourself and give the merged model."
    )


def _mask_as_trained(adapted: Any, tensors: dict[str, Tensor]) -> None:
    """An adapter that was trained under `keep_sparse` computes something else without its base's zeros."""
    from maskllm.model.sparse_lora import MARK, adapted_attribute, make_sparse

    for name, layer in list(adapted.named_modules()):
        if f"{name}.lora_A.{MARK}" in tensors:
            pruned = getattr(layer.get_base_layer(), adapted_attribute(layer)) == 0
            make_sparse(layer, name, partial(torch.masked_fill, mask=pruned, value=0))


def _holds(model: Any, tensor: Tensor | None) -> bool:
    """PEFT saves some tensors under two names, and loads only one of them."""
    return tensor is not None and any(torch.equal(own, tensor.to(own.dtype)) for own in model.parameters())


def _add_token_rows(base: Any, tensors: dict[str, Tensor]) -> None:
    """Resize the embeddings to the vocabulary that the adapter was trained with."""
    tables = (base.get_input_embeddings(), base.get_output_embeddings())
    names = [bare_name(name) for name, module in base.named_modules() if module in tables]
    rows = len(tables[0].weight)
    for key, tensor in tensors.items():
        module = re.sub(r"^base_model\.|(\.token_adapter)?(\.base_layer)?\.weight$", "", bare_name(key))
        if module in names and len(tensor) != rows:
            base.resize_token_embeddings(len(tensor), mean_resizing=False)
            for table in (base.get_input_embeddings(), base.get_output_embeddings()):
                table.weight[rows:] = torch.nan  # a row that the adapter does not fill must not go unnoticed
            return


def _merge(model: Any, what: str) -> None:
    table = model.get_input_embeddings().weight
    ids = (
        torch.linspace(0, len(table) - 1, 16).long()[None].to(table.device)
    )  # the last rows are added tokens

    def logits() -> Tensor:
        # The class's own forward, since a trainer may have wrapped the object's in a lower precision.
        found: Tensor = type(model).forward(model, input_ids=ids, use_cache=False).logits
        return found[0].float()

    if (expected := logits()).isnan().any():
        raise UserError(
            f"{what} gives NaN. If it was trained with added tokens, it must hold both the embeddings and "
            "the output head. Save it again with `save_embedding_layers=True`."
        )
    # An adapter on the head would otherwise be merged into the tied embeddings too, and the other way round.
    for module in (tied := tied_modules(model)):
        untie(module)
    try:
        while layers := list(adapter_layers(model)):
            for parent, name, layer in layers:
                setattr(parent, name, _unloaded(layer))
    except (ValueError, RuntimeError, AttributeError) as error:  # each is peft's word for "no merge"
        raise cannot_merge(what, error) from error
    for left in ("peft_config", "_hf_peft_config_loaded"):  # or `save_pretrained` would save only an adapter
        vars(model).pop(left, None)
    if tied or model.config.get_text_config().to_dict().get("tie_word_embeddings"):
        _tie_if_equal(model)

    # The median, since rounding can send a token to another expert.
    moved = ((logits() - expected).std(-1) / expected.std(-1).clamp(min=1e-12)).median()
    tolerance = TF32_TOLERANCE if table.is_cuda else FLOAT32_TOLERANCE
    if not moved <= (tolerance if model.dtype == torch.float32 else HALF_TOLERANCE):
        raise cannot_merge(what, f"that changes the model's logits by {moved:.1%}")


def tied_modules(model: nn.Module) -> list[nn.Module]:
    """Those whose weight is an embedding table that another module holds too."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    holders = [
        x for x in model.modules() if id(dict(x.named_parameters(recurse=False)).get("weight")) in tables
    ]
    return [x for x in holders if sum(other.weight is x.weight for other in holders) > 1]


def untie(module: Any) -> None:
    module.weight = nn.Parameter(module.weight.detach().clone(), module.weight.requires_grad)


def _unloaded(layer: Any) -> Any:
    """The model's own module, which now computes what PEFT's `layer` did."""
    merge = not layer.disable_adapters
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge=merge, safe_merge=False, adapter_names=None)
    if merge and not layer.merged:
        layer.merge()
    return layer.base_layer


def _tie_if_equal(model: Any) -> None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    equal = torch.equal(embedding.weight, head.weight)
    if equal:
        head.weight = embedding.weight
    for config in (model.config, model.config.get_text_config()):
        if hasattr(config, "tie_word_embeddings"):
            config.tie_word_embeddings = equal
