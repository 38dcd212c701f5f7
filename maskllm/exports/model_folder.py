"""Saving a model as its source folder with the changes applied, and with nothing private."""

import os
import shutil
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from maskllm.exports.other_files import copy_other_files, download_other_files
from maskllm.exports.private_settings import drop_private_settings, write_settings
from maskllm.exports.tensor_files import TensorWriter
from maskllm.io.environment import environment
from maskllm.io.files import read_json
from maskllm.model.attributes import holding
from maskllm.model.layers import prunable_layers
from maskllm.model.stored_weights import (
    layer_attachments,
    require_plain_weights,
    source_folder,
    stored_tensors,
)

GENERATION = "generation_config.json"
# transformers no longer writes these, and would still read them.
OLD_TOKENIZER_FILES = ("added_tokens.json", "special_tokens_map.json", "chat_template.jinja")
NOT_COMPARED = ("_name_or_path", "architectures", "transformers_version", "dtype", "quantization_config")


def save_model(model: Any, tokenizer: Any, folder: Path, shard_size: str) -> list[str]:
    """Returns notices. `shard_size` is for a model with no source folder: any other keeps its shards."""
    source = source_folder(model)
    original = source and _as_stored(model, source)
    notices = []
    if source is not None:
        if not Path(model.name_or_path).is_dir():
            download_other_files(model.name_or_path, source)
        notices = copy_other_files(source, tokenizer, folder)
    if source is None or original is None:
        _save_without_source(model, folder, shard_size)
    else:
        _save_over_source(model, original, source, folder)
    if not _has_tokenizer(folder, tokenizer):
        for name in OLD_TOKENIZER_FILES:
            (folder / name).unlink(missing_ok=True)
        tokenizer.save_pretrained(folder)
    generation = getattr(model, "generation_config", None)
    if generation is not None and not _has_generation_config(folder, generation):
        # Not `save_pretrained`: it refuses settings that many models have, such as a temperature alone.
        generation.to_json_file(folder / GENERATION, keys_to_pop=["compile_config"])
    return [*notices, *drop_private_settings(folder)]


def _as_stored(model: Any, source: Path) -> Any:
    """The model as its source describes it, with no weights. None if the source is another model by now."""
    kind = type(model.config)
    if read_json(source / "config.json").get("model_type") == kind.model_type:
        config = kind.from_pretrained(source)
    else:  # the model may be only the text part of the source
        whole = AutoConfig.from_pretrained(source, trust_remote_code=False)
        config = whole if type(whole) is kind else whole.get_text_config()
    if type(config) is not kind:
        return None
    with torch.device("meta"):
        original = type(model)(config)
    original.name_or_path = model.name_or_path
    return original


def _save_over_source(model: Any, original: Any, source: Path, folder: Path) -> None:
    config, stored = read_json(source / "config.json"), stored_tensors(source, model)
    own = original.state_dict()
    obsolete = {name for name, tensor in stored.items() if tensor.target in own}
    if config.pop("quantization_config", None):
        obsolete.update(layer_attachments(stored, original))
    else:
        require_plain_weights(stored, original)

    # A model that the user has cast to another dtype is saved in that one.
    dtype = str(model.dtype).removeprefix("torch.")
    sections = [config, *(value for value in config.values() if isinstance(value, dict))]
    declared = [
        (section, key) for section in sections for key in ("dtype", "torch_dtype") if section.get(key)
    ]
    usual = {section[key] for section, key in declared} or {
        str(stored[name].empty.dtype).removeprefix("torch.") for name in obsolete
    }
    cast = dtype not in usual
    for section, key in (declared or [(config, "dtype")]) if cast else []:
        section[key] = dtype

    TensorWriter(model, stored, obsolete, cast).write(source, folder)
    _apply_config_changes(config, original.config, model.config)
    config.pop("transformers_weights", None)
    if config != read_json(source / "config.json"):
        write_settings(folder / "config.json", config)


def _apply_config_changes(stored: dict[str, Any], before: Any, after: Any) -> None:
    """Edit the source's own JSON. Saving the config anew would drop keys that other versions read."""
    new = after.to_dict()
    section = stored if stored.get("model_type") == after.model_type else stored.get("text_config", stored)
    _update(section, before.to_dict(), new)
    if before.to_dict().get("tie_word_embeddings") != new.get("tie_word_embeddings"):
        stored["tie_word_embeddings"] = new.get("tie_word_embeddings")
    if new.get("quantization_config"):
        stored["quantization_config"] = new["quantization_config"]


def _update(stored: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> None:
    for key, value in after.items():
        if key in NOT_COMPARED or before.get(key) == value:
            continue
        if isinstance(value, dict) and "model_type" in value:  # a config inside the config
            _update(stored.get(key) or stored, before.get(key) or {}, value)
        else:
            stored[key] = value


def _has_tokenizer(folder: Path, tokenizer: Any) -> bool:
    """Whether the files that were copied into `folder` make this very tokenizer."""

    def facts(x: Any) -> list[Any]:
        limits = x.padding_side, x.model_max_length
        return [x.get_vocab(), x.chat_template, x.special_tokens_map, limits, x(" Two words.\n").input_ids]

    if not any(folder.glob("tokenizer*")):
        return False
    try:
        return facts(AutoTokenizer.from_pretrained(folder, trust_remote_code=False)) == facts(tokenizer)
    except (OSError, ValueError):  # it has code of its own, which is not run unasked
        return False


def _has_generation_config(folder: Path, generation: GenerationConfig) -> bool:
    if not (folder / GENERATION).is_file():
        return False
    stored, own = GenerationConfig.from_pretrained(folder).to_dict(), generation.to_dict()
    return all(stored.get(key) == value for key, value in own.items() if key != "transformers_version")


def _save_without_source(model: Any, folder: Path, shard_size: str) -> None:
    with ExitStack() as undo, warnings.catch_warnings():
        if not torch.cuda.is_available():  # saving imports DeepSpeed, which would warn that it finds no GPU
            undo.enter_context(environment({"DS_ACCELERATOR": os.environ.get("DS_ACCELERATOR", "cpu")}))
        undo.enter_context(holding(model, "generation_config", GenerationConfig()))  # saved later
        # transformers splits stacked experts for saving all at once, which copies most of the model. It works
        # one shard at a time if it takes the model for an offloaded one.
        if not hasattr(model, "hf_device_map") and any(x.is_stacked for x in prunable_layers(model)):
            undo.enter_context(holding(model, "hf_device_map", {"": "cpu"}))
        warnings.filterwarnings("ignore", "Attempting to save a model with offloaded modules")
        model.save_pretrained(folder, max_shard_size=shard_size)
    (folder / GENERATION).unlink(missing_ok=True)
    for shard in folder.glob("*.safetensors"):  # written for their owner alone, which a server may not be
        shutil.copymode(folder / "config.json", shard)
