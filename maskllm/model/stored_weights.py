"""The tensors in a model's files, and which of the model's own tensors transformers loads each into.

The two can differ in name and in shape: a file may store one matrix for each expert, say, which the model
stacks. Files also hold tensors that the model does not load, such as a vision tower's.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key
from transformers.modeling_utils import load_state_dict

from maskllm.errors import UserError
from maskllm.io.files import read_json
from maskllm.model.layers import decoder_blocks

# In the order in which transformers looks for them.
INDEX = "model.safetensors.index.json"
WEIGHT_FILES = ("model.safetensors", INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
# Stored inside a linear layer, but about the KV cache or the trainer, and not about the layer's weight.
HARMLESS = re.compile(r"\.([kv]_scale|_extra_state)$")


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    empty: Tensor  # its shape and dtype, on the meta device
    target: str  # its name in the model, whether or not the model has it
    reshaped: bool  # whether loading also stacks, splits or permutes it


def source_folder(model: Any) -> Path | None:
    """The local folder that `model` was loaded from, which for a hub model is in the cache."""
    name = str(model.name_or_path)
    folder = Path(name)
    if not folder.is_dir() and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        cached = try_to_load_from_cache(name, "config.json")
        folder = Path(cached).parent if isinstance(cached, str) else folder
    files = weight_files(folder) if name and (folder / "config.json").is_file() else []
    return folder if files and all(file.is_file() for file in files) else None


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers reads the weights from."""
    named = read_json(folder / "config.json").get("transformers_weights")
    for name in [named] if named else WEIGHT_FILES:
        if (folder / name).is_file():
            shards = read_json(folder / name)["weight_map"].values() if name.endswith(".json") else [name]
            return [folder / shard for shard in sorted(set(shards))]
    return []


def stored_tensors(folder: Path, model: Any) -> dict[str, StoredTensor]:
    """By stored name. It reads only the files' headers."""
    rules = getattr(model, "_weight_conversions", None)  # those that `from_pretrained` used
    rules = get_model_conversion_mapping(model) if rules is None else rules
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings: list[Any] = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    state, prefix = model.state_dict(), model.base_model_prefix
    modules = dict(model.named_modules(remove_duplicate=False))
    headers = {name: (f, x) for f in weight_files(folder) for name, x in load_state_dict(f, "meta").items()}
    found = {}
    for name in sorted(headers, key=dot_natural_key):
        target, converter = rename_source_key(name, renamings, converters, prefix, state)
        if target not in state and name in state:
            target, converter = name, None
        if f"{prefix}.{target}".rpartition(".")[0] in modules and target.rpartition(".")[0] not in modules:
            target = f"{prefix}.{target}"  # saved without the head, and not loaded
        found[name] = StoredTensor(*headers[name], target, converter is not None)
    return found


def layer_attachments(stored: dict[str, StoredTensor], model: Any) -> list[str]:
    """The stored tensors that sit inside a layer with a weight matrix, and that the model does not load."""
    state, modules = model.state_dict(), dict(model.named_modules(remove_duplicate=False))
    parts: list[nn.Module] = [
        *decoder_blocks(model),
        model.get_input_embeddings(),
        model.get_output_embeddings(),
    ]
    inside = {module for part in parts if part is not None for module in part.modules()}
    layers = {module for module in inside if any(p.ndim > 1 for p in module.parameters(recurse=False))}

    def owner(name: str) -> nn.Module:
        parent = name.rpartition(".")[0]
        return modules[parent] if parent in modules else owner(parent)

    return [
        name
        for name, tensor in stored.items()
        if tensor.target not in state and owner(tensor.target) in layers and not HARMLESS.search(name)
    ]


def require_plain_weights(stored: dict[str, StoredTensor], model: Any) -> None:
    """Refuse files whose weights mean something else than the numbers that transformers loads."""
    fix = "Start from the original model, or save this one with plain 16-bit weights"
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, tensor in stored.items():
        weight = parameters.get(tensor.target)
        if weight is not None and is_plain(weight) and not is_plain(tensor.empty):
            dtype = str(tensor.empty.dtype).removeprefix("torch.")
            raise UserError(
                f"{model.name_or_path} is quantized, although its config.json does not say so: {name} is "
                f"stored as {dtype}. {fix}."
            )
    for name in layer_attachments(stored, model):
        if not name.endswith(".bias") or load_state_dict(stored[name].file)[name].any():
            raise UserError(
                f"{model.name_or_path} stores {name} beside that layer's weight, and transformers ignores "
                "it. It may be a quantization scale, a bias or an adapter, so the weight alone would be "
                f"wrong. {fix}."
            )


def require_finite(name: str, tensor: Tensor, may_be_infinite: bool = False) -> None:
    # The extremes show any NaN or infinity, with no copy of the tensor's size.
    for extreme in tensor.detach().aminmax() if is_plain(tensor) and tensor.numel() else ():
        if extreme.isnan() or (extreme.isinf() and not may_be_infinite):
            raise UserError(
                f"{name} is not finite: it holds {float(extreme)}. Copy the model again or, if its training "
                "diverged or overflowed float16, go back to an earlier checkpoint."
            )


def is_plain(tensor: Tensor) -> bool:
    """Whether its numbers stand for themselves. Integers and 8-bit floats come with scales."""
    return tensor.is_floating_point() and tensor.element_size() > 1
