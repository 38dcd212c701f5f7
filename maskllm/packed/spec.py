"""The `quantization_config` entry that marks a packed model, as transformers and vLLM both read it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from maskllm.errors import UserError
from maskllm.io.files import check_version
from maskllm.model.weight_format import FP8, PACKED, WEIGHT_FORMATS, WeightFormat

METHOD = "maskllm"
VERSION = 2

# Sibling layers that engines join into one matrix, so each set is packed whole or not at all.
FUSED_SETS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}


def fused_set(name: str) -> tuple[str, ...]:
    """The weights that engines join with this one, where a model has them; or else its own name alone."""
    parent, _, leaf = name.removesuffix(".weight").rpartition(".")
    members = next((members for members in FUSED_SETS.values() if leaf in members), None)
    return tuple(f"{parent}.{member}.weight" for member in members) if members else (name,)


def is_packed(hf_config: Any) -> bool:
    """Say whether a Hugging Face config is that of a packed export."""
    entry = getattr(hf_config, "quantization_config", None)
    return entry is not None and dict(entry).get("quant_method") == METHOD


def format_name(hf_config: Any) -> str:
    """The `--format` of the export that a Hugging Face config belongs to."""
    return read_entry(dict(hf_config.quantization_config)).format.name if is_packed(hf_config) else "hf"


class PackedSpec(NamedTuple):
    format: WeightFormat
    modules: list[str]
    head: str | None  # the name of the output head, if that is stored in FP8


def read_entry(entry: Mapping[str, Any]) -> PackedSpec:
    """Check a `quantization_config`, of any version so far."""
    check_version("The packed model", entry.get("version"), VERSION)
    modules, name, head = entry.get("modules"), entry.get("format"), entry.get("head")
    if not isinstance(modules, list) or not all(isinstance(module, str) for module in modules):
        raise UserError("The quantization_config in config.json lists no modules. Export the model again.")
    if entry["version"] == 1:
        name = FP8.name if entry.get("fp8") is True else PACKED.name
    if str(name) not in WEIGHT_FORMATS:
        raise UserError(
            f"config.json names the format {name!r}, which this version of maskllm does not know. "
            "Upgrade maskllm, or export the model again."
        )
    return PackedSpec(WEIGHT_FORMATS[str(name)], modules, str(head) if head else None)
