"""A tiny model of any causal-LM or image-text architecture in transformers, shrunk from its defaults."""

import dataclasses
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from support.models import VOCABULARY

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
IMAGE_TEXT = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
ARCHITECTURES = sorted(CAUSAL.keys() | IMAGE_TEXT.keys())
MOST_WEIGHTS = 30_000_000

# The first pattern that matches a whole key gives its tiny value.
SIZES = {
    r".*vocab(_size.*)?": VOCABULARY,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions": 256,
    r"(num_|n_)?(hidden_|decoder_|encoder_)?(layers?|blocks)|depth": 2,
    r".*(n_groups?|topk_group|num_groups|shared_experts?)": 1,
    r"index_topk": 32,
    r".*(per_tok|per_token|top_?k|top_k_experts)|moe_k": 2,
    r".*experts|zero_expert_num": 4,
    r"mamba_(num|n)_heads": 8,
    r".*heads?(_kv)?": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r".*(head_dim|head_size|d_head|d_kv|kv_channels|lora_rank|d_state|state_size|chunk_size)": 16,
    r"mamba_d_ssm": 128,
    r".*(intermediate|ffn|mlp_dim|d_inner|dff|d_ff|expert_dim).*": 96,
    r".*(hidden_size|(hidden|embed|embedding|output|projection|proj)_dim|embedding_size).*": 64,
    r"d_model|n_embd|emb_dim|dim|lru_width": 64,
    r"base_channels": 32,
    r"first_k_dense_replace|num_dense_layers": 1,
}
NEEDED = r"head_dim|num_key_value_heads|num_experts_per_tok|n_(routed|shared)_experts"  # even if unset


def _rope(section=(2, 3, 3)):
    return {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(section)}


_PICTURE_TOKENS = {"vocabulary_map": {"<image>": 500, "<|extra_200|>": 501, "IMGIMGAZ": 502}}
_GEMMA4 = {"global_head_dim": 32, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
_GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
_ASSISTANT = {"num_kv_shared_layers": 4, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 16, "budget": 32, "compress_ratio": 4}
_MUSIC = {"text_encoder": {"model_type": "t5"}, "audio_encoder": {"model_type": "encodec"}, "decoder": {}}
# What a config needs before it can be made at all, by model type.
REQUIRED = {
    "gemma4_assistant": {"text_config": {"model_type": "gemma4_text"} | _GEMMA4 | _ASSISTANT},
    "gemma4_unified_assistant": {"text_config": {"model_type": "gemma4_unified_text"} | _GEMMA4 | _ASSISTANT},
    "diffusion_gemma": {"vision_config": {"model_type": "gemma4_vision"}},
    "gemma4": {"vision_config": {}},
    "granite4_vision": {"text_config": {"model_type": "granite4_vision_text"}},
    "musicgen": _MUSIC,
    "musicgen_melody": _MUSIC,
    "vision-encoder-decoder": {"encoder": {"model_type": "vit"}, "decoder": {"model_type": "gpt2"}},
}
# What the patterns get wrong, by model type.
CHANGES = {
    "bamba": {"attn_layer_indices": [1], "mamba_d_head": 16},
    "chameleon": _PICTURE_TOKENS,
    "cohere_compass_text": {"rope_parameters": {"full_attention": _rope((3, 3, 2))}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 64}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "emu3": _PICTURE_TOKENS,
    "ernie4_5_vl_moe_text": {"rope_parameters": _rope((3, 3, 2)), "moe_intermediate_size": [32, 16]},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "falcon_h1": {"mamba_d_head": 16, "lm_head_multiplier": 0.04},
    "gemma3n_text": {k: v for k, v in _GEMMA4.items() if "global" not in k}
    | {"intermediate_size": 96, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "glm4v_moe_text": {"rope_parameters": {"mrope_section": [2, 1, 1]}},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granite": {"logits_scaling": 8.0, "embedding_multiplier": 3.0},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    "granitemoehybrid": {"mamba_d_head": 16, "layer_types": ["mamba", "attention"]},
    "inkling_vision": {"patch_size": 4, "num_hidden_layers": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4_text": {"attention_chunk_size": 256},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "nemotron_h_omni": {"vision_config": {"video_temporal_patch_size": 2}},
    "qwen4_exp_text": {f"indexer_{key}": value for key, value in _INDEXER.items()},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "hidden_size": 64},
    "step3p5": {"sliding_window": 16},
    "gemma": {"num_attention_heads": 4, "num_key_value_heads": 1},
    "xlnet": {"d_head": 16},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
        "num_hidden_layers": 4,
        "layers_block_type": ["mamba", "hybrid"] * 2,
    },
}


def auto_class(name):
    """The class that such a model is published with."""
    if name in IMAGE_TEXT:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def tiny_config(name, **changes):
    kind = transformers.CONFIG_MAPPING[name]
    required = REQUIRED.get(name, {})
    return kind(**_merged(_merged(_shrunk(kind(**_merged({}, required))), required), changes))


def tiny_architecture(name, **changes):
    with torch.device("meta"):
        size = auto_class(name).from_config(tiny_config(name, **changes)).num_parameters()
    assert size <= MOST_WEIGHTS, f"{size:,} weights are not tiny"
    torch.manual_seed(0)
    return auto_class(name).from_config(tiny_config(name, **changes)).eval().requires_grad_(False)


def _shrunk(config):
    """The arguments that make a tiny config of this one's class."""
    values = {x.name: vars(config)[x.name] for x in dataclasses.fields(config) if x.name in vars(config)}
    small = {"is_decoder": True} if "is_decoder" in values else {}
    for key, value in values.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            small[key] = {"model_type": value.model_type} | _shrunk(value)
        elif key.endswith(("token_id", "token_index")) and type(value) is int and value >= VOCABULARY:
            small[key] = VOCABULARY - 1 - len(small)
        elif (value is None and re.fullmatch(NEEDED, key)) or (type(value) is int and size and size < value):
            small[key] = size
    if "num_attention_heads" in small and "num_key_value_heads" in small:
        small["num_key_value_heads"] = (
            2 if (values["num_key_value_heads"] or 999) < values["num_attention_heads"] else 4
        )
    if "qk_rope_head_dim" in values:
        small["num_key_value_heads"] = 4
        small.pop("head_dim", None)
    # Keep the first and the last block, and one of each other kind.
    depth = next((key for key in ("num_hidden_layers", "num_layers") if key in small), None)
    lists = {k: v for k, v in values.items() if depth and isinstance(v, list) and len(v) == values[depth]}
    if kinds := [[x for x in kind if isinstance(x, str)] for kind in zip(*lists.values(), strict=True)]:
        chosen = sorted({kinds.index(kind) for kind in kinds} | {len(kinds) - 1})
        small |= {depth: len(chosen)} | {key: [value[i] for i in chosen] for key, value in lists.items()}
    rope = values.get("rope_parameters") or {}
    if "rope_type" in rope and ("mrope_section" in rope or re.search("vl|omni|ocr|glm4v", config.model_type)):
        small["rope_parameters"] = rope | {"mrope_section": _rope()["mrope_section"]}
    return _merged(small, CHANGES.get(config.model_type, {}))


def _merged(old, new):
    """A deep copy, since configs change the dictionaries that they are given."""
    nested = {
        key: _merged(old.get(key) or {}, value) for key, value in new.items() if isinstance(value, dict)
    }
    return old | new | nested
