"""The `quantization_config` entry that marks a packed model, as transformers and vLLM both read it."""

from collections.abc import Mapping
from typing import Any

from maskllm.errors import UserError
from maskllm.files import check_version

METHOD = "maskllm"
VERSION = 1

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


def is_fp8(hf_config: Any) -> bool:
    return is_packed(hf_config) and read_entry(dict(hf_config.quantization_config))[1]


def read_entry(entry: Mapping[str, Any]) -> tuple[list[str], bool]:
    """Check a `quantization_config`. Return the names of the packed modules, and whether they hold fp8."""
    check_version("The packed model", entry.get("version"), VERSION)
    modules = entry.get("modules")
    if not isinstance(modules, list) or not all(isinstance(name, str) for name in modules):
        raise UserError("The quantization_config in config.json lists no modules. Export the model again.")
    return modules, entry.get("fp8") is True
