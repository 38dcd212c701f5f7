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
from maskllm.model.host import loading_within_memory
from maskllm.model.layers import bare_name
from maskllm.model.rounded_inputs import round_inputs
from maskllm.packed.experts import packed_module
from maskllm.packed.layer import PackedLayer
from maskllm.packed.spec import METHOD, in_a_block, is_packed, read_entry


@register_quantization_config(METHOD)
class PackedConfig(QuantizationConfigMixin):
    def __init__(self, **entry: Any) -> None:
        vars(self).update(read_entry(entry).entry())
        self.quant_method = METHOD  # type: ignore[assignment]


@register_quantizer(METHOD)
class PackedQuantizer(HfQuantizer):
    requires_calibration = True  # that is: only `pack_model` makes such a model, not `from_pretrained`
    quantization_config: PackedConfig

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        for file in (kwargs.get("checkpoint_files") or [])[:1]:
            if Path(model.name_or_path).is_dir():  # the hub's cache holds only what has been asked for
                verify_exported_file(Path(file))
        modules = dict(model.named_modules())
        names = {bare_name(name): name for name in modules}
        self.dtypes: dict[str, torch.dtype] = {}
        leaves = set()
        for saved, format in read_entry(vars(self.quantization_config)).modules.items():
            # A model class without the output head has no base prefix in its names.
            short = saved.removeprefix(f"{model.base_model_prefix}.")
            name = saved if saved in modules else names.get(bare_name(saved), short)
            if name not in modules and not format.sparse and not in_a_block(name):
                continue
            if name not in modules or (layer := packed_module(modules[name], format)) is None:
                raise UserError(
                    f"config.json says that {saved} is packed, but the model has no such layer. "
                    "Export the model again."
                )
            model.set_submodule(name, layer)
            self.dtypes[name] = layer.matrices[0].dtype
            leaves |= {re.escape(f"{name.rpartition('.')[2]}.{weight}") for weight in layer.placeholders}
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, rf"(^|\.)({'|'.join(sorted(leaves))})$"}

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        for name, dtype in self.dtypes.items():
            layer, matrices = model.get_submodule(name), []
            for matrix in layer.matrices:
                if matrix.values.is_meta:
                    raise UserError(
                        "A packed model cannot be offloaded. Give a device_map that holds all of it."
                    )
                # transformers marks what it read from the file; accelerate's hooks drop that mark.
                if not hasattr(matrix.values, "_is_hf_initialized") and not hasattr(layer, "_hf_hook"):
                    raise UserError(
                        f"The packed layer {name} has no values, so it is damaged. Export it again."
                    )
                check_packed(name, matrix)
                # transformers leaves a quantized model's renamed tensors in the file's dtype.
                part = "values" if matrix.scale is None else "scale"
                matrices.append(matrix._replace(**{part: getattr(matrix, part).to(dtype)}))
            layer.load(*matrices)

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        names = [name for name, module in model.named_modules() if isinstance(module, PackedLayer)]
        with loading_within_memory():
            for name in names:
                model.set_submodule(name, model.get_submodule(name).to_dense())
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True


def unpack_model(model: Any, rounding_inputs: bool = False) -> None:
    """Make a packed model an ordinary one with zeros in place. Any other model is left as it is.

    With `rounding_inputs` its layers go on rounding their activations, and so compute what they did.
    """
    if is_packed(model.config):
        formats = {name: x.format for name, x in model.named_modules() if isinstance(x, PackedLayer)}
        quantizer: Any = PackedQuantizer(model.config.quantization_config)
        quantizer.dequantize(model)
        for name, format in formats.items():
            if rounding_inputs and format.rounds_activations:
                round_inputs(model.get_submodule(name), format.round_inputs)
