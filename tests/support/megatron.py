"""Write a Llama's masks as Megatron-LM lays a checkpoint out, row by row and with no code of the reader's."""

import argparse
import collections
import enum
import io
import random
import sys
import types

import numpy as np
import torch

TABLES = {
    "2:4": [[1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 0, 1], [0, 1, 1, 0], [0, 1, 0, 1], [0, 0, 1, 1]],
    "1:4": [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]],
}


def _shards(get, config, rank, ranks):
    """One rank's four fused tensors, from `get(projection)`."""
    size, kv_heads = config.head_dim, config.num_key_value_heads
    queries = config.num_attention_heads // kv_heads * size
    rows = []
    for head in range(rank * kv_heads // ranks, (rank + 1) * kv_heads // ranks):
        rows.append(get("self_attn.q_proj")[head * queries : (head + 1) * queries])
        rows += [get(f"self_attn.{kind}_proj")[head * size : (head + 1) * size] for kind in "kv"]
    return {
        "self_attention.query_key_value": torch.cat(rows),
        "self_attention.dense": get("self_attn.o_proj").chunk(ranks, 1)[rank].clone(),
        "mlp.dense_h_to_4h": torch.cat(
            [get(f"mlp.{kind}_proj").chunk(ranks)[rank] for kind in ("gate", "up")]
        ),
        "mlp.dense_4h_to_h": get("mlp.down_proj").chunk(ranks, 1)[rank].clone(),
    }


def _stored(kind, weight, keep, pattern):
    if kind == "merged":
        return {"weight": weight * keep}
    if kind in ("float", "bool"):
        return {"weight": weight, "mask": keep.float() if kind == "float" else keep}
    table = torch.tensor(TABLES[pattern])
    chosen = (keep.reshape(-1, 1, 4) == table).all(-1)
    later = chosen.cumsum(-1) > 0  # ties with the chosen pattern, which must lose
    logits = torch.where(
        later & (chosen | (torch.rand(chosen.shape) < 0.2)), 1.0, torch.rand(chosen.shape) - 1
    )
    stored = {"weight": weight, "mask": torch.rand(keep.shape), "diff_mask.gate": logits.bfloat16()}
    return stored | ({"diff_mask.mask_options": table[None].float()} if kind == "logits" else {})


def save_checkpoint(root, model, mask, kind="logits", ranks=1, stages=1, iteration=2000):
    """`kind` is logits, bare-logits (no pattern table), float, bool or merged."""
    config, weights = model.config, dict(model.named_parameters())
    folder = root / ("release" if iteration == "release" else f"iter_{iteration:07d}")
    per_stage = config.num_hidden_layers // stages
    for stage in range(stages):
        for rank in range(ranks):
            encoder = collections.OrderedDict()
            for index in range(per_stage):
                name = f"model.layers.{stage * per_stage + index}.{{}}.weight".format
                dense = _shards(lambda x, name=name: weights[name(x)].detach(), config, rank, ranks)
                keeps = _shards(lambda x, name=name: mask[name(x)], config, rank, ranks)
                for module in dense:
                    stored = _stored(kind, dense[module].bfloat16(), keeps[module], str(mask.pattern))
                    stored["_extra_state"] = io.BytesIO(b"state")
                    encoder |= {f"layers.{index}.{module}.{end}": value for end, value in stored.items()}
            path = folder / (f"mp_rank_{rank:02d}" + (f"_{stage:03d}" if stages > 1 else ""))
            path.mkdir(parents=True)
            _save(encoder, path / "model_optim_rng.pt")
    (root / "latest_checkpointed_iteration.txt").write_text(str(iteration))
    return root


def _save(encoder, path):
    """With objects of a module that cannot be imported afterwards, as Megatron's own are."""
    module = sys.modules["megatron_enums"] = types.ModuleType("megatron_enums")
    module.ModelType = enum.Enum("ModelType", "decoder", module="megatron_enums")
    try:
        content = {
            "args": argparse.Namespace(model_type=module.ModelType.decoder, params_dtype=torch.bfloat16),
            "checkpoint_version": 3.0,
            "model": {"language_model": {"encoder": encoder}},
            "optimizer": collections.defaultdict(dict, step=1),
            "rng_state": [random.getstate(), np.random.get_state(), torch.get_rng_state()],
        }
        torch.save(content, path)
    finally:
        del sys.modules["megatron_enums"]
