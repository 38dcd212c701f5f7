"""vLLM's method for a packed linear layer or output head."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.utils import set_weight_attrs

from maskllm.kernels.sparse_linear.linear import arrange, sparse_linear, warm_up
from maskllm.model.weight_format import WeightFormat
from maskllm.packed.layer import unpacked
from maskllm.packed.vllm_plugin.dense import hand_over
from maskllm.packed.vllm_plugin.weights import LayerMatrix, frozen


class PackedLinearMethod(LinearMethodBase):  # type: ignore[misc]
    def __init__(self, name: str, format: WeightFormat) -> None:
        self.format, self.matrix = format, LayerMatrix(name, format)

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        columns, rows = input_size_per_partition, sum(output_partition_sizes)
        self._arguments = columns, output_partition_sizes, input_size, output_size, params_dtype
        for parameter in self.matrix.create(layer, rows, columns, columns != input_size, params_dtype):
            # With these attributes vLLM's own loaders fuse and shard the stored form.
            axes = {"output_dim": 0, "input_dim": 1} if parameter.ndim == 2 else {"output_dim": 0}
            set_weight_attrs(parameter, axes | extra_weight_attrs)
        # Files hold a placeholder for the dense weight, which is passed over.
        layer.weight = frozen(torch.zeros(1, dtype=torch.uint8))
        set_weight_attrs(layer.weight, {"weight_loader": lambda *args, **kwargs: None})

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, "num_org_embeddings_per_partition"):  # vLLM pads a head's vocabulary with zeros
            layer.scale.data[layer.num_org_embeddings_per_partition :] = 1
        weight = self.matrix.loaded(layer)
        # LoRA reads the device from it, and EAGLE compares it with a draft's.
        layer.weight = frozen(weight.values.new_empty(0, dtype=weight.dtype))
        if self.format.sparse:
            warm_up(weight := arrange(weight))
            self.matrix.hold(layer, weight)
        elif method := hand_over(layer, {"": weight}, lambda x: x.create_weights(layer, *self._arguments)):
            layer.quant_method = method
        else:
            self.matrix.hold(layer, unpacked(weight))

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.format.sparse:
            return sparse_linear(x, self.matrix.get(layer), bias)
        return F.linear(self.format.round_inputs(x), layer.values, bias)
