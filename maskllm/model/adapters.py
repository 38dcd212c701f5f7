"""Merging a PEFT adapter (a LoRA, say) into its base model, with a proof that the merge is right."""

import re
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from maskllm.errors import UserError
from maskllm.model.layers import bare_name

# How far a token's logits may move in a merge, relative to their size. Merging rounds 16-bit weights.
FLOAT32_TOLERANCE, HALF_TOLERANCE = 1e-3, 0.1


@torch.no_grad()
def merge_adapter(folder: str, bases: Iterable[Any]) -> Any:
    """Merge into the first of `bases` that the adapter fits. They are one model, in several classes."""
    import peft

    if peft.PeftConfig.from_pretrained(folder).is_prompt_learning:
        raise UserError(
            f"{folder} is a learned prompt, which cannot be merged into weights. Give its base model."
        )
    faults, tensors = [], peft.load_peft_weights(folder, device="cpu")
    for base in bases:
        _add_token_rows(base, tensors)
        with warnings.catch_warnings(action="ignore"):  # what peft warns of is checked here
            try:
                adapted = peft.PeftModel(base, peft.PeftConfig.from_pretrained(folder))
                keys = adapted.load_adapter(folder, "default", torch_device="cpu")
            except (ValueError, RuntimeError, IndexError) as error:
                faults.append(" ".join(str(error).split())[:300].rstrip("."))
                continue
            if unused := [key for key in keys.unexpected_keys if not _holds(adapted, tensors.get(key))]:
                faults.append(f"the model has no place for its tensor {unused[0]}")
            elif keys.missing_keys:
                faults.append(f"it lacks the tensor {keys.missing_keys[0]}")
            else:
                return _merge(adapted.eval(), folder)
    raise UserError(
        f"The adapter {folder} does not fit its base model: {faults[0]}. Check base_model_name_or_path in "
        "adapter_config.json, or merge it yourself and give the merged model."
    )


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


def _merge(adapted: Any, folder: str) -> Any:
    table = adapted.get_input_embeddings().weight
    ids = torch.linspace(0, len(table) - 1, 16).long()[None]  # the last rows are those of added tokens
    expected = adapted(input_ids=ids, use_cache=False).logits[0].float()
    if expected.isnan().any():
        raise UserError(
            f"The adapter {folder} gives NaN. If it was trained with added tokens, it must hold both the "
            "embeddings and the output head. Save it again with `save_embedding_layers=True`."
        )
    # An adapter on the head would otherwise be merged into the tied embeddings too, and the other way round.
    holders = [module for module in adapted.modules() for p in module.parameters(False) if p is table]
    for module in holders[1:]:
        module.weight = nn.Parameter(table.clone())
    tied = adapted.get_base_model().config.get_text_config().to_dict().get("tie_word_embeddings")
    try:
        merged = adapted.merge_and_unload()
    except (ValueError, RuntimeError, AttributeError) as error:  # each is peft's word for "no merge"
        raise UserError(f"The adapter {folder} cannot be merged ({error}). Give its base model.") from error
    if tied or len(holders) > 1:
        _tie_if_equal(merged)

    found = merged(input_ids=ids, use_cache=False).logits[0].float()
    # The median, since rounding can send a token to another expert.
    moved = ((found - expected).std(-1) / expected.std(-1).clamp(min=1e-12)).median()
    if not moved <= (FLOAT32_TOLERANCE if merged.dtype == torch.float32 else HALF_TOLERANCE):
        raise UserError(
            f"Merging the adapter {folder} changes the model's logits by {moved:.1%}, so this kind "
            "cannot be merged. Train a plain LoRA, or give a model that you have merged and checked."
        )
    return merged


def _tie_if_equal(model: Any) -> None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    equal = torch.equal(embedding.weight, head.weight)
    if equal:
        head.weight = embedding.weight
    for config in (model.config, model.config.get_text_config()):
        if hasattr(config, "tie_word_embeddings"):
            config.tie_word_embeddings = equal
