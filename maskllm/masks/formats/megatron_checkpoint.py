"""The masks in a Megatron-LM checkpoint of a Llama-shaped model, on any number of ranks and stages."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from maskllm.errors import UserError
from maskllm.io.progress import progress_bar
from maskllm.masks.formats.assembler import Assembler, binary, nonzero_if_pruned
from maskllm.masks.formats.torch_save import load_tensors, stored_tensor
from maskllm.masks.layer_mask import LayerMask
from maskllm.masks.mask import Mask
from maskllm.masks.mask_file import reading
from maskllm.model.attention_sizes import common_heads, common_key_value_heads
from maskllm.model.patterns import Pattern

LATEST = "latest_checkpointed_iteration.txt"
RANK_FILE = "model_optim_rng.pt"
RANK_FOLDER = re.compile(r"mp_rank_([0-9]{2})(?:_([0-9]{3}))?")
QKV, ATTENTION_OUT = "self_attention.query_key_value", "self_attention.dense"
GATE_UP, DOWN = "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"
PATTERN_BY_LOGITS = {6: Pattern(2, 4), 4: Pattern(1, 4)}

Encoder = dict[str, Any]


def is_megatron(path: Path) -> bool:
    """Whether `path` is a checkpoint's root, one of its iterations, or one rank's file."""
    if path.is_dir():
        return (path / LATEST).is_file() or any(path.glob(f"mp_rank_*/{RANK_FILE}"))
    return path.name == RANK_FILE and RANK_FOLDER.fullmatch(path.absolute().parent.name) is not None


def read_megatron(path: Path, model: Any) -> Mask:
    if model is None:
        raise UserError(f"{path} is a Megatron checkpoint. Give its Hugging Face model with --model.")
    assembler, config, block = Assembler(path, model), model.config, 0
    heads = (common_heads(config), common_key_value_heads(config))
    bar: Any = progress_bar(total=config.num_hidden_layers, desc="Reading the mask", unit="block")
    with reading(path), bar:
        for files in _stages(_iteration(path)):
            ranks = [_encoder(file) for file in files]
            # Every pipeline stage numbers its layers from 0.
            for index in range(sum(key.endswith(f".{QKV}.weight") for key in ranks[0])):
                for name, keep, weight in _block(ranks, f"layers.{index}", heads):
                    assembler.add(f"model.layers.{block}.{name}.weight", LayerMask.of(keep, weight=weight))
                block += 1
                bar.update()
        if block != config.num_hidden_layers:
            raise UserError(
                f"{path} has {block} decoder blocks, and the model {config.num_hidden_layers}. Check that "
                "every pipeline stage is there, and that --model is the checkpoint's own."
            )
        return assembler.finish()


def _iteration(path: Path) -> Path:
    if path.is_file():
        return path.absolute().parent.parent
    if not (path / LATEST).is_file():
        return path
    raw = (path / LATEST).read_bytes()
    latest = raw.decode(json.detect_encoding(raw)).strip().lower()
    return path / (latest if latest == "release" else f"iter_{int(latest):07d}")


def _stages(folder: Path) -> list[list[Path]]:
    """The rank files: for each pipeline stage, its tensor-parallel ranks in order."""
    found = {}
    for file in folder.glob(f"mp_rank_*/{RANK_FILE}"):
        if match := RANK_FOLDER.fullmatch(file.parent.name):
            found[int(match[2] or 0), int(match[1])] = file
    stages, ranks = (1 + max((place[axis] for place in found), default=0) for axis in (0, 1))
    if len(found) != stages * ranks:
        raise UserError(f"{folder} lacks the {RANK_FILE} of one rank or more. Copy the whole checkpoint.")
    return [[found[stage, rank] for rank in range(ranks)] for stage in range(stages)]


def _encoder(file: Path) -> Encoder:
    with reading(file):
        stored = load_tensors(file)
    try:
        return dict(stored["model"]["language_model"]["encoder"])
    except (KeyError, TypeError) as error:
        raise UserError(
            f"{file} has no model.language_model.encoder, so it is not in Megatron-LM's classic layout. "
            "Convert it to a Hugging Face model, and give that folder as the mask."
        ) from error


def _block(ranks: list[Encoder], prefix: str, heads: tuple[int, int]) -> Iterator[tuple[str, Tensor, Tensor]]:
    """(Hugging Face name, mask, weight) of each projection."""
    for module in (QKV, ATTENTION_OUT, GATE_UP, DOWN):
        name = f"{prefix}.{module}"
        shards = [stored_tensor(rank.get(f"{name}.weight"), f"{name}.weight") for rank in ranks]
        masks = [_shard_mask(rank, name, shard) for rank, shard in zip(ranks, shards, strict=True)]
        weights = _join(module, shards, heads)
        for projection, keep in _join(module, masks, heads).items():
            yield projection, keep, weights[projection]


def _shard_mask(rank: Encoder, name: str, weight: Tensor) -> Tensor:
    gate, options, hard = (f"{name}.{end}" for end in ("diff_mask.gate", "diff_mask.mask_options", "mask"))
    if gate in rank:  # then `mask` is only the last sample, and may be soft
        logits = stored_tensor(rank[gate], gate)
        if logits.isnan().any():
            raise ValueError(f"{gate} holds NaN")
        if options in rank:
            table = binary(stored_tensor(rank[options], options), options).reshape(logits.shape[-1], -1)
        else:
            table = PATTERN_BY_LOGITS[logits.shape[-1]].table()
        if len(logits) * table.shape[1] != weight.numel():
            raise ValueError(f"{gate} has {len(logits)} groups for a weight of {list(weight.shape)}")
        return table[logits.argmax(-1)].view(weight.shape)
    if hard in rank:
        return binary(stored_tensor(rank[hard], hard), hard).reshape(weight.shape)
    return nonzero_if_pruned(weight)


def _join(module: str, shards: list[Tensor], heads: tuple[int, int]) -> dict[str, Tensor]:
    if module in (ATTENTION_OUT, DOWN):
        return {"mlp.down_proj" if module == DOWN else "self_attn.o_proj": torch.cat(shards, dim=1)}
    if module == GATE_UP:  # each rank holds its gate rows, then its up rows
        gates, ups = zip(*(shard.chunk(2) for shard in shards), strict=True)
        return {"mlp.gate_proj": torch.cat(gates), "mlp.up_proj": torch.cat(ups)}
    # One run of rows for each KV head: its query heads, then its key, then its value.
    fused, (queries, kv_heads) = torch.cat(shards), heads
    size, rest = divmod(len(fused), queries + 2 * kv_heads)
    if rest:
        raise UserError(
            f"The checkpoint's {len(fused)} attention rows do not fit {queries} query and {kv_heads} KV "
            "heads. Check that every rank is there, and that --model is the checkpoint's own."
        )
    parts = fused.unflatten(0, (kv_heads, -1)).split([queries // kv_heads * size, size, size], dim=1)
    return {f"self_attn.{kind}_proj": part.flatten(0, 1) for kind, part in zip("qkv", parts, strict=True)}
