"""Handing a loaded dense layer over to vLLM's own FP8 and int4 kernels, in compressed-tensors' form."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)

from maskllm.kernels.sparse_linear.packing import PackedWeight
from maskllm.model.weight_format import WeightFormat
from maskllm.packed.vllm_plugin.weights import logger


def hand_over(layer: Any, weights: Mapping[str, PackedWeight], create: Callable[[Any], None]) -> Any:
    """vLLM's method for `layer`, ready to run; None where it has no kernel for this device, type or shape.

    `weights` go by the prefix of vLLM's parameters, and `create` makes those with the method it is given.
    """
    first = next(iter(weights.values()))
    whole_groups = not any(x.columns % (x.format.group or 1) for x in weights.values())
    if not (first.values.is_cuda and whole_groups) or first.dtype == torch.float32:
        return None
    before = layer._parameters
    layer._parameters = {name: parameter for name, parameter in before.items() if "bias" in name}
    try:
        with first.values.device:
            create(method := _config(first.format).get_quant_method(layer, "dense"))
    except (ValueError, RuntimeError, AssertionError) as error:  # each kernel declines in its own way
        if isinstance(error, torch.OutOfMemoryError):
            raise
        layer._parameters = before
        cause = " ".join(str(error).split())
        logger.warning_once("A dense %s layer runs unpacked, in 16 bits: %s", first.format.name, cause)
        return None
    for prefix, weight in weights.items():
        _fill(layer, prefix, weight)
    method.process_weights_after_loading(layer)
    return method


def _config(format: WeightFormat) -> Any:
    group: dict[str, Any] = {"targets": ["re:dense.*"], "format": "float-quantized"}
    group["weights"] = {"num_bits": 8, "type": "float", "strategy": "channel"}
    if format.rounds_activations:
        group["input_activations"] = group["weights"] | {"strategy": "token", "dynamic": True}
    if format.group:
        group["weights"] = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": format.group}
        group["format"] = "pack-quantized"
    return CompressedTensorsConfig.from_config({"config_groups": {"dense": group}, "format": group["format"]})


def _fill(layer: nn.Module, prefix: str, weight: PackedWeight) -> None:
    """Our bytes are theirs: e4m3, or eight codes above -8 in a word, with the first in its lowest bits."""
    assert weight.scale is not None
    codes = layer.get_parameter(f"{prefix}weight_packed" if weight.format.group else f"{prefix}weight")
    codes.data = weight.values.data.view(codes.dtype).view(codes.shape)
    if weight.format.group:
        layer.get_parameter(f"{prefix}weight_shape").data[:] = torch.tensor([codes.shape[-2], weight.columns])
    scales = layer.get_parameter(f"{prefix}weight_scale")
    scales.data.copy_(weight.scale.view(scales.shape))
