"""Naming a model's weights by their content, so that all replicas of a deployment load the same."""

from pathlib import Path

from huggingface_hub import snapshot_download, try_to_load_from_cache

from maskllm.config.common import ModelOptions
from maskllm.errors import UserError
from maskllm.io.digest import digest
from maskllm.io.export_manifest import LOADED_FILES, MANIFEST, ExportManifest, checksums
from maskllm.io.files import read_json
from maskllm.io.storage import Location

_SUFFIXES = (".safetensors", ".bin", ".pt", ".gguf")
_COMMIT_LENGTH = 40


def weights_name(options: ModelOptions) -> str:
    """The same for every copy of a folder. A hub model goes by its commit."""
    folder = Location(options.model)
    if Path(options.model).parent.name == "snapshots" and len(folder.name) == _COMMIT_LENGTH:
        return folder.name  # a commit in the hub's cache
    if name := _folder_name(folder):
        if (adapter := folder / "adapter_config.json").exists():
            base = read_json(adapter.fetch()).get("base_model_name_or_path")
            return digest(name, base and weights_name(options.section(ModelOptions, model=base)))
        return name
    from maskllm.model.loading import load_config  # it imports torch

    load_config(options)  # it refuses a wrong path or name, and asks the hub for the newest commit
    if folder.exists():
        return "none"  # vLLM can make weights up, for a benchmark
    return Path(str(try_to_load_from_cache(options.model, "config.json"))).parent.name


def source_of(options: ModelOptions, name: str) -> str:
    """Where these weights are now: at --model, at a hub's older commit, or among a run's earlier results."""
    try:
        if weights_name(options) == name:
            return options.model
        raise UserError(
            f"{options.model} no longer holds the weights {name} that this server began with. Put them back, "
            "or deploy again. Give each export a folder of its own."
        )
    except UserError:
        if len(name) == _COMMIT_LENGTH:
            files = [*LOADED_FILES, MANIFEST, "*.safetensors", "*.py"]
            return str(snapshot_download(options.model, revision=name, allow_patterns=files))
        run, _, export = str(Location(options.model)).rpartition("/")
        is_bucket = run.endswith(":/")
        for results in [] if is_bucket else Location(f"{run}/earlier").children():
            if _folder_name(results / export) == name:
                return str(results / export)
        raise


def _folder_name(folder: Location) -> str | None:
    if manifest := ExportManifest.find(folder):  # loading checks the files against it
        sums = {name: checksum for name, checksum in manifest.files.items() if checksum}
    else:
        sums = checksums({file.name: file for file in folder.children() if file.name.endswith(_SUFFIXES)})
    return digest(sorted(sums.items())) if sums else None
