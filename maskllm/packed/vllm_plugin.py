"""The vLLM plugin that loads packed exports. vLLM calls `register` in each of its processes.

Only vLLM imports this. It is not in serve/, since a script named serve.py that starts vLLM would hide that.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.utils import set_weight_attrs

from maskllm.errors import UserError
from maskllm.io.export_manifest import verify_export
from maskllm.kernels.sparse_linear import arrange, kernel_name, sparse_linear, warm_up
from maskllm.kernels.sparse_linear.packing import (
    COLUMNS_PER_BYTE,
    Layout,
    PackedWeight,
    check_packed,
    stored_tensors,
)
from maskllm.kernels.sparse_linear.tiles import PADDING_PLACES
from maskllm.model.layers import bare_name
from maskllm.model.weight_format import FP8, WeightFormat
from maskllm.packed.spec import FUSED_SETS, METHOD, PackedSpec, read_entry

logger = init_logger("vllm.maskllm")  # vLLM prints only the loggers under its own name


def register() -> None:
    register_quantization_config(METHOD)(VllmPackedConfig)


class VllmPackedConfig(QuantizationConfig):  # type: ignore[misc]
    def __init__(self, spec: PackedSpec) -> None:
        super().__init__()
        self.format, self.modules, self.fp8_head = spec.format, set(spec.modules), spec.head is not None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "VllmPackedConfig":
        return cls(read_entry(config))

    def get_name(self) -> Any:
        return METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0  # older GPUs take the plain path

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def maybe_update_config(self, model_name: str, **_: Any) -> None:
        """vLLM does not check a quantized model for missing tensors."""
        if any(Path(model_name).glob("*.safetensors")):  # else they are streamed from a store, or made up
            verify_export(model_name)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        # Mappers expect a tensor's name, and nested models apply theirs in turn, so keep both spellings.
        renamed = hf_to_vllm_mapper.apply_list([f"{name}.values" for name in self.modules])
        self.modules |= {name.removesuffix(".values") for name in renamed}

    def get_quant_method(self, layer: nn.Module, prefix: str) -> LinearMethodBase | None:
        if isinstance(layer, ParallelLMHead) and self.fp8_head:
            return PackedLinearMethod(prefix, FP8, sparse=False)
        if not isinstance(layer, LinearBase):
            return None
        parent, _, leaf = prefix.rpartition(".")
        members = self.packed_modules_mapping.get(leaf) or FUSED_SETS.get(leaf, ())
        # An export packs a fused set whole or not at all, so one member speaks for the set.
        names = {bare_name(f"{parent}.{member}") for member in (leaf, *members)}
        packed = not names.isdisjoint(map(bare_name, self.modules))
        return PackedLinearMethod(prefix, self.format) if packed else UnquantizedLinearMethod()


class PackedLinearMethod(LinearMethodBase):  # type: ignore[misc]
    def __init__(self, name: str, format: WeightFormat, sparse: bool = True) -> None:
        self.name, self.format, self.sparse = name, format, sparse
        # `--load-format dummy`, for benchmarks, does not know how to make up a packed weight.
        self.dummy = get_current_vllm_config().load_config.load_format == "dummy"

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        self.dtype = params_dtype
        self.rows, self.columns = sum(output_partition_sizes), input_size_per_partition
        unit = self.format.group or COLUMNS_PER_BYTE
        if self.columns != input_size and self.columns % unit:
            raise UserError(
                f"Tensor parallelism leaves {self.name} {self.columns} inputs a GPU, and {self.format.name} "
                f"needs a multiple of {unit}. Use fewer GPUs a replica, or export in another --format."
            )
        parts = stored_tensors(self.format, self.rows, self.columns, params_dtype, self.sparse)
        for name, (shape, dtype) in parts.items():
            # With these attributes vLLM's own loaders fuse and shard the stored form. Zero is no valid place
            # or scale, so a part that the checkpoint lacks is caught after loading.
            parameter = nn.Parameter(torch.zeros(shape, dtype=dtype), requires_grad=False)
            axes = {"output_dim": 0, "input_dim": 1} if len(shape) == 2 else {"output_dim": 0}
            set_weight_attrs(parameter, axes | extra_weight_attrs)
            layer.register_parameter(name, parameter)
        # Files hold a placeholder for the dense weight, which is passed over.
        layer.weight = nn.Parameter(torch.zeros(1, dtype=torch.uint8), requires_grad=False)
        set_weight_attrs(layer.weight, {"weight_loader": lambda *args, **kwargs: None})

    def process_weights_after_loading(self, layer: Any) -> None:
        # LoRA reads the device from it, and EAGLE compares it with a draft's.
        layer.weight = nn.Parameter(layer.values.new_empty(0, dtype=self.dtype), requires_grad=False)
        weight = self._weight(layer, "stored")
        if self.dummy:
            _make_up(weight)
        elif weight.scale is not None and not self.sparse:  # vLLM pads the vocabulary with zeros
            weight.scale.data[layer.num_org_embeddings_per_partition :] = 1
        check_packed(self.name, weight)
        if self.sparse:
            kernel = kernel_name(weight.values.device, weight.dtype, self.format)
            logger.info_once("maskllm packed layers run on: %s, as %s", kernel, self.format.name)
        weight = arrange(weight)
        warm_up(weight)
        self.layout = weight.layout
        for name, part in weight._asdict().items():
            if isinstance(part, Tensor):
                setattr(layer, name, nn.Parameter(part.data, requires_grad=False))

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return sparse_linear(x, self._weight(layer, self.layout), bias)

    def _weight(self, layer: Any, layout: Layout) -> PackedWeight:
        meta, scale = layer.meta if self.sparse else None, layer.scale if self.format.rounds else None
        return PackedWeight(layer.values, meta, scale, self.format, self.rows, self.columns, layout)


def _make_up(weight: PackedWeight) -> None:
    if weight.meta is not None:
        weight.meta.data.fill_(PADDING_PLACES)
    if weight.scale is not None:
        codes = weight.values.data.random_(256)
        if weight.format.bits == 8:
            codes &= 0b1011_1111  # below 2, and so never NaN
        weight.scale.data.fill_(2**-10)
