"""Writing a source folder's weight files again, with the model's tensors in place of the stored ones."""

import re
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import dot_natural_key, revert_weight_conversion
from transformers.modeling_utils import load_state_dict

from maskllm.exports.private_settings import write_settings
from maskllm.io.files import atomic_file, read_json
from maskllm.io.progress import progress_bar
from maskllm.model.layers import bare_name
from maskllm.model.stored_weights import INDEX, StoredTensor, is_plain, require_finite


class TensorWriter:
    """Each tensor keeps its stored name and file. Only one file's tensors are in memory at a time."""

    def __init__(self, model: Any, stored: dict[str, StoredTensor], obsolete: set[str], cast: bool) -> None:
        """`obsolete` tensors are left out unless the model has them. With `cast`, the model's dtypes win."""
        self.model, self.stored, self.cast, self.state = model, stored, cast, model.state_dict()
        # By stored name: the model's tensor as it is, or else the model's tensors that it is reshaped from.
        self.direct = {k: x.target for k, x in stored.items() if x.target in self.state and not x.reshaped}
        self.reshaped: dict[str, tuple[tuple[str, ...], str]] = {}
        self.files = {
            name: x.file for name, x in stored.items() if name in self.direct or name not in obsolete
        }
        self._revert = lru_cache(1)(lambda names: self._stored_form({k: self.state[k] for k in names}))
        self.parameters = dict(model.named_parameters(remove_duplicate=False))
        self._place_the_rest()

    def write(self, source: Path, folder: Path) -> None:
        shards: dict[Path, list[str]] = defaultdict(list)
        for name in sorted(self.files, key=dot_natural_key):
            shards[self.files[name]].append(name)
        indexed = len(shards) > 1 or any(file.name.startswith("model-") for file in shards)
        places, size = dict[str, str](), 0
        for number, file in enumerate(progress_bar(sorted(shards), desc="Writing", unit="file"), 1):
            renamed = f"model-{number:05}-of-{len(shards):05}.safetensors" if indexed else "model.safetensors"
            name = file.name if indexed and file.suffix == ".safetensors" else renamed
            tensors = self._shard(file, shards[file])
            with atomic_file(folder / name) as path:
                save_file(tensors, path, {"format": "pt"})
            places |= dict.fromkeys(tensors, name)
            size += sum(tensor.nbytes for tensor in tensors.values())
            del tensors
        if indexed:
            index = read_json(source / INDEX) if (source / INDEX).is_file() else {}
            metadata = index.get("metadata", {}) | {"total_size": size}
            write_settings(
                folder / INDEX, index | {"metadata": metadata, "weight_map": dict(sorted(places.items()))}
            )

    def _place_the_rest(self) -> None:
        """Find a name and a file for the model's tensors that are stored in another shape, or not at all."""
        placed = {self.state[name].data_ptr() for name in self.direct.values()}  # tied ones are stored once
        skipped = {*self.direct.values(), *(self.model._keys_to_ignore_on_save or ())}
        pairs = [*self.direct.items(), *((k, x.target) for k, x in self.stored.items() if not x.reshaped)]
        # Granite's experts.down_proj is stored as output_linear.weight, which is no name for its module.
        siblings = {x.rpartition(".")[0]: k for k, x in pairs if k.rpartition(".")[2] == x.rpartition(".")[2]}
        blocks, last = defaultdict(list), max(x.file for x in self.stored.values())
        targets = {x.target.rpartition(".")[0] for x in self.stored.values() if x.reshaped}
        for name, tensor in self.state.items():
            if name in skipped or tensor.data_ptr() in placed:
                continue
            module, _, leaf = name.rpartition(".")
            if module in siblings and module not in targets:
                new = f"{siblings[module].rpartition('.')[0]}.{leaf}".lstrip(".")
                self.direct[new], self.files[new] = name, self.stored[siblings[module]].file
            else:  # by block, since one stored tensor may be made of several
                block = re.match(r".*?\.[0-9]+\.", name)
                blocks[block and block[0]].append(name)
        known = {self._key(name): name for name, x in self.stored.items() if x.reshaped}
        for names in blocks.values():
            for made in self._stored_form({name: self.state[name].to("meta") for name in names}):
                name = made if made in self.stored else known.get(self._key(made), made)
                self.reshaped[name] = tuple(names), made
                self.files[name] = self.stored[name].file if name in self.stored else last

    def _key(self, name: str) -> str:
        return bare_name(name.removeprefix(f"{self.model.base_model_prefix}."))

    def _stored_form(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return dict(revert_weight_conversion(self.model, tensors))

    def _shard(self, file: Path, names: list[str]) -> dict[str, Tensor]:
        originals, tensors, seen = load_state_dict(file), {}, set()
        for name in names:
            if name in self.direct:
                tensor = self.state[self.direct[name]].cpu()
            elif name in self.reshaped:
                group, made = self.reshaped[name]
                tensor = self._revert(group)[made].cpu()
            else:
                tensor = originals[name]
            if name in originals and not self.cast:
                tensor = _in_stored_dtype(tensor, originals[name])
            # Also what the model does not load. A buffer, such as an attention mask, may hold infinity.
            require_finite(name, tensor, may_be_infinite=self.direct.get(name) not in self.parameters)
            tensor = tensor.contiguous()
            tensors[name] = tensor.clone() if tensor.data_ptr() in seen else tensor  # a file shares nothing
            seen.add(tensor.data_ptr())
        return tensors


def _in_stored_dtype(tensor: Tensor, original: Tensor) -> Tensor:
    """A value that only loading has changed, by rounding it to the model's dtype, gets all its bits back."""
    if tensor.dtype == original.dtype or not (is_plain(tensor) and is_plain(original)):
        return tensor
    converted = tensor.to(original.dtype)
    if tensor.shape != original.shape:
        return converted
    return torch.where((original.to(tensor.dtype) == tensor) & (tensor != 0), original, converted)
