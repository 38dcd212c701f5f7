"""The vLLM plugin that loads packed exports. vLLM calls `register` in each of its processes."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.utils import set_weight_attrs

from maskllm.errors import UserError
from maskllm.kernels import arrange, kernel_name, sparse_linear, warm_up
from maskllm.kernels.linear import compute_dtype
from maskllm.kernels.packing import COLUMNS_PER_BYTE, check_packed
from maskllm.kernels.tiles import PADDING_PLACES
from maskllm.packed.spec import FUSED_SETS, METHOD, read_entry

logger = init_logger("vllm.maskllm")  # vLLM prints only the loggers under its own name


def register() -> None:
    register_quantization_config(METHOD)(PackedConfig)


class PackedConfig(QuantizationConfig):  # type: ignore[misc]
    def __init__(self, modules: list[str], fp8: bool) -> None:
        super().__init__()
        self.modules, self.fp8 = set(modules), fp8

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "PackedConfig":
        return cls(*read_entry(config))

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

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        # Mappers expect a tensor's name, and nested models apply theirs in turn, so keep both spellings.
        renamed = hf_to_vllm_mapper.apply_list([f"{name}.values" for name in self.modules])
        self.modules |= {name.removesuffix(".values") for name in renamed}

    def get_quant_method(self, layer: nn.Module, prefix: str) -> LinearMethodBase | None:
        if not isinstance(layer, LinearBase):
            return None
        parent, _, leaf = prefix.rpartition(".")
        members = self.packed_modules_mapping.get(leaf) or FUSED_SETS.get(leaf, ())
        # An export packs a fused set whole or not at all, so one member speaks for the set.
        packed = any(f"{parent}.{member}" in self.modules for member in (leaf, *members))
        return PackedLinearMethod(prefix, self.fp8) if packed else UnquantizedLinearMethod()


class PackedLinearMethod(LinearMethodBase):  # type: ignore[misc]
    def __init__(self, name: str, fp8: bool) -> None:
        self.name, self.fp8 = name, fp8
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
        self.rows, self.columns = sum(output_partition_sizes), input_size_per_partition
        if self.columns % COLUMNS_PER_BYTE:
            raise UserError(
                f"Tensor parallelism leaves {self.name} {self.columns} inputs a GPU, and packing needs "
                f"a multiple of {COLUMNS_PER_BYTE}. Use fewer GPUs a replica, or export with --format hf."
            )

        def add(name: str, dtype: torch.dtype, *width: int) -> None:
            # With these attributes vLLM's own loaders fuse and shard the stored form. Zero is no valid place
            # or scale, so a part that the checkpoint lacks is caught after loading.
            parameter = nn.Parameter(torch.zeros(self.rows, *width, dtype=dtype), requires_grad=False)
            axes = {"output_dim": 0, "input_dim": 1} if width else {"output_dim": 0}
            set_weight_attrs(parameter, axes | extra_weight_attrs)
            layer.register_parameter(name, parameter)

        add("values", torch.uint8 if self.fp8 else params_dtype, self.columns // 2)
        add("meta", torch.uint8, self.columns // COLUMNS_PER_BYTE)
        if self.fp8:
            add("scale", params_dtype)

    def process_weights_after_loading(self, layer: Any) -> None:
        values, meta, scale = layer.values.data, layer.meta.data, layer.scale.data if self.fp8 else None
        if self.dummy:
            meta.fill_(PADDING_PLACES)
            if scale is not None:
                values.random_(64)
                scale.fill_(2**-10)
        check_packed(self.name, values, meta, self.rows, self.columns, scale)
        kernel = kernel_name(values.device, compute_dtype(values, scale))
        logger.info_once("maskllm packed layers run on: %s", kernel)
        values, meta = arrange(values, meta, scale)
        warm_up(values, meta, self.rows, self.columns, scale)
        layer.values, layer.meta = (nn.Parameter(tensor, requires_grad=False) for tensor in (values, meta))

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return sparse_linear(x, layer.values, layer.meta, bias, self.rows, layer.scale if self.fp8 else None)
