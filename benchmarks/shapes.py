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
}
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
HARDWARE = f"{torch.cuda.get_device_name() if DEVICE.type == 'cuda' else 'CPU'}, torch {torch.__version__}"


def random_model(shape, layers=None):
    """In host memory. The blocks share their values, so that a 7B model is made in a second."""
    config = transformers.LlamaConfig(
        **dict(zip(_KEYS, SHAPES[shape], strict=True)), max_position_embeddings=4096
    )
    config.num_hidden_layers = layers or config.num_hidden_layers
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    drawn = {}
    for name, weight in list(model.named_parameters()):
        module, kind = name.removesuffix(".weight"), name.split(".")[-2]
        if kind not in drawn:
            values = torch.randn(weight.shape, device=DEVICE, dtype=weight.dtype) * 0.02 + (weight.ndim == 1)
            drawn[kind] = values.cpu()
        model.get_submodule(module).weight = torch.nn.Parameter(drawn[kind], requires_grad=False)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return model.eval()


def random_splits(model, seq_len):
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=64 * seq_len)
    held_out = token_samples(tokens[: 2 * seq_len], seq_len)
    return Splits(token_samples(tokens, seq_len, 0), held_out, held_out)


def magnitude_mask(model):
    """Of a `random_model`, whose blocks are all alike."""
    mask, first = Mask(Pattern(2, 4), "magnitude", "random"), {}
    for layer in prunable_layers(model):
        kind = layer.name.split(".")[-2]
        if kind not in first:
            mask.add(layer, mask.pattern.top(layer.weight.to(DEVICE).abs()))
            first[kind] = mask.entries[layer.name]
        mask.entries[layer.name] = first[kind]
    return mask
