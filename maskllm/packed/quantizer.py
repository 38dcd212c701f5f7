"""Importing this module lets `from_pretrained` open a packed export."""

import re
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from maskllm.errors import UserError
from maskllm.io.export_manifest import verify_exported_file
from maskllm.kernels.sparse_linear.packing import check_packed
from maskllm.model.layers import bare_name
from maskllm.model.weight_format import FP8, WEIGHT_FORMATS
from maskllm.packed.layer import SparseLinear, packable
from maskllm.packed.spec import METHOD, VERSION, is_packed, read_entry


@register_quantization_config(METHOD)
class PackedConfig(QuantizationConfigMixin):
    def __init__(self, **entry: Any) -> None:
        spec = read_entry(entry)
        self.version, self.format = VERSION, spec.format.name
        self.modules, self.head = spec.modules, spec.head
        self.quant_method = METHOD  # type: ignore[assignment]


@register_quantizer(METHOD)
class PackedQuantizer(HfQuantizer):
    requires_calibration = True  # that is: only `pack_model` makes such a model, not `from_pretrained`
    quantization_config: PackedConfig

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        for file in (kwargs.get("checkpoint_files") or [])[:1]:
            if Path(model.name_or_path).is_dir():  # the hub's cache holds only what has been asked for
                verify_exported_file(Path(file))
        config, modules = self.quantization_config, dict(model.named_modules())
        names = {bare_name(name): name for name in modules}
        self.dtypes: dict[str, torch.dtype] = {}
        head = [config.head] if config.head and bare_name(config.head) in names else []
        for saved in *config.modules, *head:
            # A model class without the output head has no base prefix in its names.
            short = saved.removeprefix(f"{model.base_model_prefix}.")
            name = saved if saved in modules else names.get(bare_name(saved), short)
            if name not in modules or not packable(modules[name]):
                raise UserError(
                    f"config.json says that {saved} is packed, but the model has no such linear layer. "
                    "Export the model again."
                )
            format = FP8 if saved in head else WEIGHT_FORMATS[config.format]
            model.set_submodule(name, SparseLinear(modules[name], format, sparse=saved not in head))
            self.dtypes[name] = modules[name].weight.dtype
        # The files hold a placeholder as each packed layer's weight.
        leaves = "|".join(sorted({re.escape(name.rpartition(".")[2]) for name in self.dtypes}))
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, rf"(^|\.)({leaves})\.weight$"}

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        for name, dtype in self.dtypes.items():
            layer = model.get_submodule(name)
            if layer.values.is_meta:
                raise UserError("A packed model cannot be offloaded. Give a device_map that holds all of it.")
            # transformers marks what it read from the file; accelerate's hooks drop that mark.
            if not hasattr(layer.values, "_is_hf_initialized") and not hasattr(layer, "_hf_hook"):
                raise UserError(f"The packed layer {name} has no values, so it is damaged. Export it again.")
            check_packed(name, layer.packed)
            # transformers leaves a quantized model's renamed tensors in the file's dtype.
            part = "values" if layer.scale is None else "scale"
            layer.load(layer.packed._replace(**{part: getattr(layer, part).to(dtype)}))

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


def unpack_model(model: Any) -> None:
    """Make a packed model an ordinary one with zeros in place. Any other model is left as it is."""
    if is_packed(model.config):
        quantizer: Any = PackedQuantizer(model.config.quantization_config)
        quantizer.dequantize(model)
