"""Loading a mask from a file of any format, a run, a hub repository or a sparse model."""

import re
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from maskllm.config.common import ModelOptions
from maskllm.errors import UserError
from maskllm.io.compact import CompactFile
from maskllm.io.export_manifest import ExportManifest, verify_exported_file
from maskllm.io.storage import Location
from maskllm.masks.formats.assembler import nonzero_if_pruned
from maskllm.masks.formats.megatron_checkpoint import is_megatron, read_megatron
from maskllm.masks.formats.npz import NPZ_FILE, read_npz
from maskllm.masks.formats.torch_save import read_pt
from maskllm.masks.layer_mask import LayerMask, infer_pattern
from maskllm.masks.mask import Mask
from maskllm.masks.mask_file import read_mask_file, reading
from maskllm.model.layers import bare_name, prunable_layers
from maskllm.model.patterns import Pattern
from maskllm.model.placement import set_weight

MASK_FILE, WEIGHTS_FILE = "mask.safetensors", "weights.safetensors"
# What a folder or a hub repository may hold, best first. The last is the name of the published masks.
FILE_NAMES = (MASK_FILE, NPZ_FILE, "mask_compressed.npz")
MODEL_FILES = ("config.json", "adapter_config.json")
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.npz)(?<!\.pt)(?<!\.safetensors)")


def load_mask(source: str | Path, model: torch.nn.Module | None = None) -> Mask:
    """Read a mask file of any format, a run, a hub repository's mask, or the zeros of a sparse model.

    Other tools' files need `model` for their shapes; one on the meta device will do.
    """
    path = find_mask(str(source))
    if path is None:
        return _read_model(str(source), model)
    verify_exported_file(path)
    if is_megatron(path):
        return read_megatron(path, model)
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] == b"{" and not start.startswith(b"PK\x03\x04"):
        mask = Mask(**read_mask_file(path))
        return mask if model is None else mask.named_for(model)
    if start.startswith(b"PK"):
        with reading(path), zipfile.ZipFile(path) as archive:
            pickled = any(name.endswith("/data.pkl") for name in archive.namelist())
        return read_pt(path, model) if pickled else read_npz(path, model)
    if start.startswith(b"version h"):
        raise UserError(f"{path} is a Git LFS pointer, not the mask itself. Run `git lfs pull` there.")
    raise UserError(
        f"{path} is no mask, or is damaged. Give a mask.safetensors, an .npz, a .pt saved by torch 1.6 or "
        "later, or a folder."
    )


def find_mask(source: str) -> Path | None:
    """The local file or Megatron folder that `source` names. None where it names a model instead."""
    if run := _mask_folder(Location(source)):
        return (run / MASK_FILE).fetch()  # and not a remote run's checkpoints too
    path = Location(source).fetch()
    if not path.exists():
        if HUB_NAME.fullmatch(source) and not Path(source.partition("/")[0]).is_dir():
            return _download(source)
        raise UserError(f"{source} does not exist. Give a mask file, a run's folder or a hub repository.")
    if path.is_file() or is_megatron(path):
        return path
    found = next((path / name for name in FILE_NAMES if (path / name).is_file()), None)
    if found is None and not any((path / name).is_file() for name in MODEL_FILES):
        raise UserError(
            f"{source} holds no {MASK_FILE}, model or Megatron checkpoint. If it is a run, let it go on; "
            "otherwise name the mask file itself."
        )
    return found


def _mask_folder(run: Location) -> Location | None:
    """The folder of a run's final mask or, until it has one, of its best mask so far."""
    if (run / MASK_FILE).exists():
        return run
    best = [
        x for x in (run / "checkpoints").children() if x.name.startswith("best-") and (x / MASK_FILE).exists()
    ]
    return max(best, key=str, default=None)


def mask_of_model(model: torch.nn.Module, name: str) -> Mask:
    """The mask that the zeros of a sparse model show. A group may keep fewer than its pattern allows."""
    mask = zeros_of_model(model, name)
    if not mask.entries:
        raise UserError(f"{name} is dense: no layer of it is pruned. Give a mask, as `maskllm prune` makes.")
    return mask


def zeros_of_model(model: torch.nn.Module, name: str) -> Mask:
    """As `mask_of_model`, but a dense model gives a mask with no layers."""
    mask = Mask(None, "taken from a sparse model", name)
    if origin := ExportManifest.find(Path(getattr(model, "name_or_path", "") or name)):
        mask = Mask(None, origin.method, origin.model, origin.weights_changed)
    # A dense layer that an export has rounded to int4 has many zeros, but not in its pattern.
    pattern = Pattern.parse(origin.pattern) if origin and origin.pattern and origin.weights_changed else None
    for layer in prunable_layers(model):
        keep = nonzero_if_pruned(layer.weight)
        if not keep.all() and (not pattern or pattern.holds(layer.inputs_last(keep))):
            mask.entries[layer.name] = LayerMask.of(keep, layer.transposed, layer.weight)
    mask.pattern = infer_pattern(mask.entries.values()) if mask.entries else None
    return mask


def changed_weights(source: str, mask: Mask, model: Any = None) -> dict[str, torch.Tensor]:
    """The weights of `source` that `mask` covers or that differ from `model`'s. A mask file has none."""
    place = Location(source)
    if not mask.weights_changed:
        return {}
    if (place / "model" / "config.json").exists():
        source = str(place / "model")
    elif (run := _mask_folder(place)) and (run / WEIGHTS_FILE).exists():
        return _differing(dict(CompactFile((run / WEIGHTS_FILE).fetch())), mask, model)
    elif find_mask(source):
        return {}
    sparse = load_unpacked(ModelOptions(model=source))
    mask.named_for(sparse).require_applicable(sparse)
    return _differing({name: weight.data for name, weight in sparse.named_parameters()}, mask, model)


def run_weights(source: str, mask: Mask, model: Any) -> dict[str, torch.Tensor]:
    """The weights that a run trained or rounded with `mask`, if `source` is a run and `model` lacks them."""
    lacks = mask.weights_changed and mask.first_foreign_layer(model)
    return changed_weights(source, mask, model) if lacks and _mask_folder(Location(source)) else {}


@torch.no_grad()
def set_weights(model: Any, weights: Mapping[str, torch.Tensor]) -> None:
    for name, weight in weights.items():
        set_weight(model.get_parameter(name), weight)


def apply_with_weights(model: Any, mask: Mask, weights: Mapping[str, torch.Tensor]) -> None:
    set_weights(model, weights)
    mask.apply(model)


def _differing(weights: dict[str, torch.Tensor], mask: Mask, model: Any) -> dict[str, torch.Tensor]:
    theirs = {bare_name(name): weight for name, weight in weights.items()}
    found = {name: theirs[bare_name(name)] for name in mask.names}
    for name, own in [] if model is None else model.named_parameters():
        weight = theirs.get(bare_name(name), own)
        if name not in found and weight is not own and not torch.equal(weight.to(own), own):
            found[name] = weight
    return found


def load_unpacked(options: ModelOptions) -> Any:
    """A model with plain linear layers. A packed export is unpacked, and a quantized model is refused."""
    from maskllm import packed  # transformers is slow to import, and mask files do not need it
    from maskllm.model import loading

    if not packed.is_packed(config := loading.load_config(options)):
        loading.require_dense(config)
    model = loading.load_model(options)
    packed.unpack_model(model)
    return model


def _read_model(source: str, model: torch.nn.Module | None) -> Mask:
    sparse = load_unpacked(ModelOptions(model=source))
    mask = mask_of_model(sparse, source).named_for(model or sparse)
    # Our own exports say whether their weights were changed. For others, the weights must show it.
    if model is not None and ExportManifest.find(Path(sparse.name_or_path or source)) is None:
        mask.weights_changed = mask.first_foreign_layer(model) is not None
    return mask


def _download(repository: str) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

    with suppress(HfHubHTTPError, ValueError):  # no such repository, or not for us
        for name in (*FILE_NAMES, MODEL_FILES[0]):
            with suppress(EntryNotFoundError):  # no such file, or no connection and none in the cache
                path = Path(hf_hub_download(repository, name))
                return path if name in FILE_NAMES else None
    raise UserError(
        f"{repository} is no path here, and the hub gave no mask or model of that name. Check the name and "
        "the connection; a private or gated repository needs HF_TOKEN."
    )
