"""Tiny mixtures of experts that know a little English by heart, so that pruning does them harm."""

import copy
from functools import cache

import torch
import transformers

from support.models import FAMILIES, VOCABULARY, english, tiny_tokenizer

KNOWN = english()[:2000]

_SIZES = FAMILIES["mixtral"] | {"intermediate_size": 64, "vocab_size": VOCABULARY}
MIXTURES = {
    "qwen3_moe": _SIZES | {"moe_intermediate_size": 64, "head_dim": 16},
    "mixtral": _SIZES,
    "granitemoe": _SIZES,
}


def trained_mixture(family):
    return copy.deepcopy(_trained_mixture(family))


@cache
def _trained_mixture(family):
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **MIXTURES[family], **ids)
    model = transformers.AutoModelForCausalLM.from_config(config)
    windows = torch.tensor(tiny_tokenizer()(KNOWN).input_ids).unfold(0, 32, 1)
    adam = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(80):
        ids = windows[torch.randint(len(windows), (8,))]
        model(ids, labels=ids).loss.backward()
        adam.step()
        adam.zero_grad()
    return model.eval().requires_grad_(False)
