"""Copying all of a source folder's files but its weights and the stale copies of them."""

import logging
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub
from safetensors import SafetensorError
from transformers.modeling_utils import load_state_dict

from maskllm.io.export_manifest import MANIFEST
from maskllm.masks import MASK_FILE
from maskllm.model.layers import bare_name
from maskllm.model.stored_weights import WEIGHT_FILES, StoredTensor

log = logging.getLogger(__name__)

# The whole model for another framework, or an optimizer's state. Some engines would load these dense copies.
COPIES = (
    *("pytorch_model*", "tf_model*", "flax_model*", "rust_model*", "openvino_model*", "consolidated*"),
    *("model.pt", "model.pth", "model.bin", "model.ckpt*", "optimizer.*", "*_states.pt", "*.index.json"),
    *("*.gguf", "*.ggml", "*.onnx", "*.onnx_data", "*.onnx.data", "*.tflite", "*.nemo", "*.distcp"),
)
TENSOR_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".npz", ".h5", ".msgpack")
OUR_OUTPUTS = (MANIFEST, MASK_FILE, "run.json")


def download_other_files(name: str, snapshot: Path) -> None:
    """Loading a hub model fetches only the files that transformers needs."""
    skipped = [*COPIES, *(f"*/{pattern}" for pattern in COPIES), "*/model*.safetensors", "*/model*.bin"]
    try:
        huggingface_hub.snapshot_download(name, revision=snapshot.name, ignore_patterns=skipped)
    except OSError as error:
        cause = str(error).partition("\n")[0]
        log.warning("The export gets only those files of %s that are downloaded already: %s", name, cause)


def copy_other_files(source: Path, stored: dict[str, StoredTensor], folder: Path) -> None:
    weights = {tensor.file for tensor in stored.values()} | {source / name for name in WEIGHT_FILES[:2]}
    stale = []
    for path in sorted(set(_files(source, folder)) - weights):
        if _is_copy_of_weights(path, stored):
            stale.append(str(path.relative_to(source)))
        elif path.name != MANIFEST:
            target = folder / path.relative_to(source)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
    if stale:
        log.info("Left out of the export, as copies of the unpruned weights: %s.", ", ".join(stale))


def _files(source: Path, destination: Path) -> Iterator[Path]:
    """Without hidden folders such as .git, and without our own outputs, which users put inside the source."""
    for parent, folders, files in os.walk(source):
        children = [Path(parent, name) for name in folders if not name.startswith(".")]
        folders[:] = [
            child.name
            for child in children
            if not destination.resolve().is_relative_to(child.resolve())
            and not any((child / name).exists() for name in OUR_OUTPUTS)
        ]
        yield from (path for name in files if (path := Path(parent, name)).is_file())


def _is_copy_of_weights(path: Path, stored: dict[str, StoredTensor]) -> bool:
    if any(fnmatch(path.name.lower(), pattern) for pattern in COPIES):
        return True
    if path.suffix.lower() in TENSOR_SUFFIXES:  # these are not safe to open, so their size must tell
        return path.stat().st_size > sum(tensor.empty.nbytes for tensor in stored.values()) / 4
    if path.suffix != ".safetensors":
        return False
    try:
        theirs = load_state_dict(path, "meta")
    except (SafetensorError, ValueError):
        return True
    ours = {bare_name(name): x.empty.shape for name, x in stored.items() if x.empty.ndim > 1}
    same_shapes = Counter(ours.values()) & Counter(tensor.shape for tensor in theirs.values())
    same_names = any(ours.get(bare_name(name)) == tensor.shape for name, tensor in theirs.items())
    return same_names or same_shapes.total() > 0.9 * len(ours)
