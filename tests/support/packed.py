"""Plain models that compute what a packed export should, built without the export's code."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
import transformers

from maskllm.model.layers import prunable_layers
from maskllm.model.weight_format import FP8, INT4, round_activations, weight_format
from support.models import FAMILIES, VOCABULARY

EXPERT_FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "granitemoe": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 128, "head_dim": 32, "mlp_only_layers": [1]},
}


def tiny_mixture(family, dtype=torch.float32, **changes):
    """Its experts can be cut into two shards of whole int4 groups, and its rows have different scales."""
    sizes = {"hidden_size": 128, "num_experts_per_tok": 2, "vocab_size": VOCABULARY, "initializer_range": 0.1}
    settings = FAMILIES["llama"] | sizes | EXPERT_FAMILIES.get(family, {}) | changes
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    for layer in prunable_layers(model):
        layer.weight.mul_(2.0 ** -torch.randint(3, (*layer.weight.shape[:-1], 1)))
    return model


def as_vllm_rounds(x):
    """A dense FP8 layer's inputs: each token's largest is the largest code. Gradients pass through."""
    scale = x.detach().abs().amax(-1, keepdim=True).float() / 448
    return x + (((x.detach() * (1 / scale)).to(torch.float8_e4m3fn).float() * scale).to(x.dtype) - x.detach())


def round_as_exported(model, format, dense=(), dense_layers="fp8"):
    """Round in place. Layers with a part of `dense` in their names are not stored sparse."""
    for layer in prunable_layers(model):
        own = weight_format(format)
        inputs = round_activations if own.rounds_activations else None
        if any(part in layer.name for part in dense):
            own, inputs = {"fp8": (FP8, as_vllm_rounds), "int4": (INT4, None)}.get(dense_layers, (None, None))
        if own:
            layer.weight.data.copy_(layer.inputs_last(own.round(layer.inputs_last(layer.weight.data))))
        if inputs and layer.weight.ndim == 2:
            layer.module.register_forward_pre_hook(lambda _, given, inputs=inputs: inputs(given[0]))
        elif inputs:
            layer.module.forward = partial(_each_expert, layer.module, inputs)
    return model


def plain_twin(model, mask, *rounding):
    mask.apply(twin := copy.deepcopy(model))
    return round_as_exported(twin, *rounding)


def _each_expert(experts, rounded, x, chosen, shares):
    """Our kernels apply the gate in float32. An earlier rounding would pick other FP8 values after it."""
    total, wide = torch.zeros_like(x), torch.float32 if rounded is round_activations else x.dtype
    for number, (gate_up, down) in enumerate(zip(experts.gate_up_proj, experts.down_proj, strict=True)):
        gate, up = F.linear(rounded(x).to(wide), gate_up.to(wide)).chunk(2, -1)
        share = (shares * (chosen == number)).sum(1, keepdim=True)
        total = total + share * F.linear(rounded((F.silu(gate) * up).to(x.dtype)), down)
    return total.to(x.dtype)
