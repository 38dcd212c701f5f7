"""Importing this module lets `from_pretrained` open a packed export."""

from typing import Any

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from maskllm.errors import UserError
from maskllm.kernels.packing import check_packed
from maskllm.packed.layer import SparseLinear, packable
from maskllm.packed.spec import METHOD, read_entry


@register_quantization_config(METHOD)
class PackedConfig(QuantizationConfigMixin):
    def __init__(self, **entry: Any) -> None:
        self.modules, self.fp8 = read_entry(entry)
        self.version = entry["version"]
        self.quant_method = METHOD  # type: ignore[assignment]


@register_quantizer(METHOD)
class PackedQuantizer(HfQuantizer):
    requires_calibration = True  # that is: only `pack_model` makes such a model, not `from_pretrained`
    quantization_config: PackedConfig

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        modules = dict(model.named_modules())
        self.dtypes: dict[str, torch.dtype] = {}
        for saved in self.quantization_config.modules:
            # A model class without the output head has no base prefix in its names.
            name = saved if saved in modules else saved.removeprefix(f"{model.base_model_prefix}.")
            if name not in modules or not packable(modules[name]):
                raise UserError(
                    f"config.json says that {saved} is packed, but the model has no such linear layer. "
                    "Export the model again."
                )
            layer = SparseLinear(modules[name], self.quantization_config.fp8)
            model.set_submodule(name, layer)
            self.dtypes[name] = modules[name].weight.dtype

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        for name, dtype in self.dtypes.items():
            layer = model.get_submodule(name)
            if layer.values.is_meta:
                raise UserError("A packed model cannot be offloaded. Give a device_map that holds all of it.")
            # transformers marks what it read from the file; accelerate's hooks drop that mark.
            if not hasattr(layer.values, "_is_hf_initialized") and not hasattr(layer, "_hf_hook"):
                raise UserError(f"The packed layer {name} has no values, so it is damaged. Export it again.")
            values, meta, scale = layer.values, layer.meta, layer.scale
            check_packed(name, values, meta, layer.out_features, layer.in_features, scale)
            # transformers leaves a quantized model's renamed tensors in the file's dtype.
            if scale is None:
                layer.load(values.to(dtype), meta, None)
            else:
                layer.load(values, meta, scale.to(dtype))

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        for name, module in list(model.named_modules()):
            if isinstance(module, SparseLinear):
                model.set_submodule(name, module.to_dense())
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True
