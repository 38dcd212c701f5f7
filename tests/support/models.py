"""Tiny models of each family with random weights, a tokenizer for them, and real text."""

from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import tokenizers
import torch
import transformers

VOCABULARY = 512
_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
_GROUPED = _SIZES | {"intermediate_size": 128, "num_key_value_heads": 2}
FAMILIES = {
    "llama": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 16},
    "qwen2": _GROUPED,
    "qwen3": _GROUPED | {"head_dim": 16},
    "gemma": _GROUPED | {"head_dim": 16},
    "gemma2": _GROUPED | {"head_dim": 16, "sliding_window": 16, "final_logit_softcapping": 2.0},
    "phi3": _GROUPED | {"original_max_position_embeddings": 256},
    "gpt2": _SIZES,
    "opt": _SIZES | {"ffn_dim": 128, "word_embed_proj_dim": 64},
    "gpt_neox": _SIZES | {"intermediate_size": 128},
    "bloom": {"hidden_size": 64, "n_layer": 2, "n_head": 4},
    "mixtral": _GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2},
}


@cache
def english():
    return "\n\n".join(topics[name] for name in sorted(topics))[:120_000]


@cache
def _vocabulary():
    bpe = tokenizers.ByteLevelBPETokenizer()
    specials = ["<pad>", "<s>", "</s>"]
    bpe.train_from_iterator([english()], VOCABULARY, special_tokens=specials, show_progress=False)
    return bpe.to_str()


def stored_tokenizer():
    """For tests that pin token ids: `english()`, and so its vocabulary, differs between Pythons."""
    return tiny_tokenizer((Path(__file__).parents[1] / "fixtures/tokenizer.json").read_text("utf-8"))


def tiny_tokenizer(vocabulary=None):
    """Byte-level BPE that has a BOS token and does not add it."""
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(vocabulary or _vocabulary()),
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
    )


def tiny_model(family="llama", *, seed=0, dtype=torch.float32, **changes):
    ids = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **(FAMILIES[family] | ids | changes))
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)


def save_tiny_model(folder, family="llama", **changes):
    tiny_model(family, **changes).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def download(name):
    """A small published model in float32, and its tokenizer."""
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model, transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"needs {name} from the hub")


def with_sentinels(count=20):
    """The tiny tokenizer, with T5's sentinels in T5's order: the last id is <extra_id_0>."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([f"<extra_id_{n}>" for n in reversed(range(count))], special_tokens=True)
    return tokenizer


def save_tiny_embedder(folder, seed=0):
    config = transformers.BertConfig(
        vocab_size=VOCABULARY, intermediate_size=64, initializer_range=0.2, **_SIZES
    )
    torch.manual_seed(seed)
    transformers.BertModel(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
