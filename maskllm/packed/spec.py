"""The `quantization_config` entry that marks a packed model, as transformers and vLLM both read it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from maskllm.errors import UserError
from maskllm.io.files import check_version
from maskllm.model.weight_format import DENSE_FORMATS, FP8, FP8_WEIGHTS, PACKED, WEIGHT_FORMATS, WeightFormat

METHOD = "maskllm"
VERSION = 3

# Sibling layers that engines join into one matrix, so each set is packed whole or not at all.
FUSED_SETS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
# The model types whose experts both engines can load packed, and the prefixes of those experts' tensors.
EXPERT_FAMILIES = ("qwen3_moe", "mixtral", "granitemoe")
EXPERT_WEIGHTS = {"gate_up_proj": "gate_up_", "down_proj": "down_"}


def fused_set(name: str) -> tuple[str, ...]:
    """The weights that engines join with this one, where a model has them; or else its own name alone."""
    parent, _, leaf = name.removesuffix(".weight").rpartition(".")
    if leaf in EXPERT_WEIGHTS and not name.endswith(".weight"):
        return tuple(f"{parent}.{member}" for member in EXPERT_WEIGHTS)
    members = next((members for members in FUSED_SETS.values() if leaf in members), None)
    return tuple(f"{parent}.{member}.weight" for member in members) if members else (name,)


def in_a_block(name: str) -> bool:
    """Of the modules that an export lists, only the output head is not."""
    return any(part.isdigit() for part in name.split("."))


def is_packed(hf_config: Any) -> bool:
    """Say whether a Hugging Face config is that of a packed export."""
    entry = getattr(hf_config, "quantization_config", None)
    return entry is not None and dict(entry).get("quant_method") == METHOD


def format_name(hf_config: Any) -> str:
    """The `--format` of the export that a Hugging Face config belongs to."""
    return read_entry(dict(hf_config.quantization_config)).format.name if is_packed(hf_config) else "hf"


class PackedSpec(NamedTuple):
    format: WeightFormat
    modules: dict[str, WeightFormat]  # the 2:4 ones have `format`, and the others a dense one

    @property
    def head(self) -> str | None:
        """The name of the output head, if that is rounded."""
        return next((name for name in self.modules if not in_a_block(name)), None)

    def entry(self) -> dict[str, Any]:
        sparse = [name for name, format in self.modules.items() if format.sparse]
        dense = {name: format.name for name, format in self.modules.items() if not format.sparse}
        return {"version": VERSION, "format": self.format.name, "modules": sparse, "dense": dense}


def read_entry(entry: Mapping[str, Any]) -> PackedSpec:
    """Check a `quantization_config`, of any version so far."""
    check_version("The packed model", entry.get("version"), VERSION)
    modules, name, dense = entry.get("modules"), entry.get("format"), entry.get("dense", {})
    if not (
        isinstance(modules, list) and isinstance(dense, dict) and all(isinstance(x, str) for x in modules)
    ):
        raise UserError("The quantization_config in config.json lists no modules. Export the model again.")
    if entry["version"] == 1:
        name = FP8.name if entry.get("fp8") is True else PACKED.name
    format = _known(name, WEIGHT_FORMATS)
    formats = dict.fromkeys(modules, format) | {x: _known(dense[x], DENSE_FORMATS) for x in dense}
    return PackedSpec(format, formats | ({str(entry["head"]): FP8_WEIGHTS} if entry.get("head") else {}))


def _known(name: object, formats: Mapping[str, WeightFormat]) -> WeightFormat:
    if str(name) not in formats:
        raise UserError(
            f"config.json names the format {name!r}, which this version of maskllm does not know. "
            "Upgrade maskllm, or export the model again."
        )
    return formats[str(name)]
