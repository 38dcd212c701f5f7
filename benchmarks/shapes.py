"""Models of real shapes with random weights, for measuring speed and memory."""

import numpy as np
import torch
import transformers

from maskllm.data import Splits, token_samples
from maskllm.masks import Mask
from maskllm.model.layers import prunable_layers
from maskllm.model.patterns import Pattern

_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
SHAPES = {
    "tiny": (64, 128, 2, 4, 2, 512),
    "smollm2-135m": (576, 1536, 30, 9, 3, 49152),
    "llama-3.2-1b": (2048, 8192, 16, 32, 8, 128256),
    "llama-2-7b": (4096, 11008, 32, 32, 32, 32000),
    "llama-3-8b": (4096, 14336, 32, 32, 8, 128256),
    "llama-3-70b": (8192, 28672, 80, 64, 8, 128256),
    "tiny-moe": (64, 128, 2, 4, 2, 512),
    "qwen3-30b-a3b": (2048, 6144, 48, 32, 4, 151936),
    "mixtral-8x7b": (4096, 14336, 32, 32, 8, 32000),
    "qwen2.5-14b": (5120, 13824, 48, 40, 8, 152064),
}
EXPERTS = {  # their number, how many a token meets, and their width
    "tiny-moe": (8, 2, 32),
    "qwen3-30b-a3b": (128, 8, 768),
    "mixtral-8x7b": (8, 2, 14336),
}
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
HARDWARE = f"{torch.cuda.get_device_name() if DEVICE.type == 'cuda' else 'CPU'}, torch {torch.__version__}"


def shape_config(shape, layers=None):
    """A Llama of these sizes or, with experts, a Qwen3."""
    sizes = dict(zip(_KEYS, SHAPES[shape], strict=True), max_position_embeddings=4096, dtype="bfloat16")
    sizes["num_hidden_layers"] = layers or sizes["num_hidden_layers"]
    if shape not in EXPERTS:
        return transformers.LlamaConfig(**sizes)
    experts = zip(
        ("num_experts", "num_experts_per_tok", "moe_intermediate_size"), EXPERTS[shape], strict=True
    )
    return transformers.Qwen3MoeConfig(**sizes, **dict(experts), head_dim=128, norm_topk_prob=True)


def random_model(shape, layers=None):
    """In host memory. The blocks share their values, so that a 7B model is made in a second."""
    config = shape_config(shape, layers)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    drawn = {}
    for name, weight in list(model.named_parameters()):
        (module, _, attribute), kind = name.rpartition("."), _kind(name)
        if kind not in drawn:
            values = torch.randn(weight.shape, device=DEVICE, dtype=weight.dtype) * 0.02 + (weight.ndim == 1)
            drawn[kind] = values.cpu()
        setattr(model.get_submodule(module), attribute, torch.nn.Parameter(drawn[kind], requires_grad=False))
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return model.eval()


def _kind(name):
    return tuple(name.split(".")[-2:])


def random_splits(model, seq_len, windows=64, held_out_windows=2):
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=windows * seq_len)
    held_out = token_samples(tokens[: held_out_windows * seq_len], seq_len)
    return Splits(token_samples(tokens, seq_len, 0), held_out, held_out)


def magnitude_mask(model):
    """Of a `random_model`, whose blocks are all alike."""
    mask, first = Mask(Pattern(2, 4), "magnitude", "random"), {}
    for layer in prunable_layers(model):
        if (kind := _kind(layer.name)) not in first:
            mask.add(layer, mask.pattern.top(layer.weight.to(DEVICE).abs()))
            first[kind] = mask.entries[layer.name]
        mask.entries[layer.name] = first[kind]
    return mask
