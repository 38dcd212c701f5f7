"""The vLLM plugin that loads packed exports. vLLM calls `register` in each of its processes.

Only vLLM imports this. It is not in serve/, since a script named serve.py that starts vLLM would hide that.
"""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from maskllm.io.export_manifest import verify_export
from maskllm.model.layers import bare_name
from maskllm.model.weight_format import WeightFormat
from maskllm.packed.spec import FUSED_SETS, METHOD, PackedSpec, read_entry
from maskllm.packed.vllm_plugin.experts import PackedExpertsMethod
from maskllm.packed.vllm_plugin.linear import PackedLinearMethod


def register() -> None:
    register_quantization_config(METHOD)(VllmPackedConfig)


class VllmPackedConfig(QuantizationConfig):  # type: ignore[misc]
    def __init__(self, spec: PackedSpec) -> None:
        super().__init__()
        self.modules, self.head = spec.modules, spec.modules[spec.head] if spec.head else None
        self._formats = _by_comparable_name(self.modules)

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
        renamed = hf_to_vllm_mapper.apply_dict({f"{name}.values": x for name, x in self.modules.items()})
        self.modules |= {name.removesuffix(".values"): format for name, format in renamed.items()}
        self._formats = _by_comparable_name(self.modules)

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        parent, _, leaf = prefix.rpartition(".")
        members = self.packed_modules_mapping.get(leaf) or FUSED_SETS.get(leaf, ())
        # An export stores a fused set in one format, so one member speaks for the set.
        names = (_comparable(f"{parent}.{member}") for member in (leaf, *members))
        format = next(filter(None, map(self._formats.get, names)), None)
        format = self.head if isinstance(layer, ParallelLMHead) else format
        if format and isinstance(layer, RoutedExperts):
            return PackedExpertsMethod(layer.moe_config, prefix, format)
        if format and isinstance(layer, LinearBase | ParallelLMHead):
            return PackedLinearMethod(prefix, format)
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


def _by_comparable_name(modules: dict[str, WeightFormat]) -> dict[str, WeightFormat]:
    return {_comparable(name): format for name, format in modules.items()}


def _comparable(name: str) -> str:
    """transformers calls some families' `block_sparse_moe` an `mlp`."""
    return bare_name(name.strip(".")).replace(".block_sparse_moe.", ".mlp.")
