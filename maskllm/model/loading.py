"""Loading Hugging Face models and tokenizers, with clear refusals."""

import copy
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from maskllm.config.common import ModelOptions
from maskllm.errors import UserError
from maskllm.io.export_manifest import MANIFEST, ExportManifest, verify_export
from maskllm.io.files import read_json
from maskllm.io.progress import progress_bar
from maskllm.io.storage import Location, is_url
from maskllm.model.adapters import merge_adapter
from maskllm.model.host import loading_within_memory
from maskllm.model.stored_weights import require_plain_weights, source_folder, stored_tensors

log = logging.getLogger(__name__)

DEFAULT_WINDOW = 2048
_ADAPTER = "adapter_config.json"
_VERIFIED = "maskllm_verified"
_LIMIT = re.compile(r"max_(seq|sequence|context)_len(gth)?|max_target_positions|context_length")


def model_source(name: str) -> str:
    """What to hand to `from_pretrained`: a local folder or a hub name. An export must have all its files."""
    path = Location(name).fetch() if is_url(name) else Path(name).expanduser()
    if path.is_dir():
        verify_export(path, read_weights=False)
        if (path / "config.json").exists() or (path / _ADAPTER).exists():
            return str(path)
        hint = f"Did you mean {path / 'model'}?" if (path / "model").is_dir() else "Check --model."
        raise UserError(f"{name} is not a model folder: it has no config.json. {hint}")
    if path.exists():
        raise UserError(f"{name} is a file. Give --model the folder that holds config.json and the weights.")
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or Path(name.split("/")[0]).is_dir():
        raise UserError(f"The model folder {name} does not exist. Check --model.")
    return name


def weights_source(name: str) -> str:
    """`model_source`, for whatever goes on to load the weights. Those of an export are verified first."""
    source = model_source(name)
    if folder := Path(source) if Path(source).is_dir() else _download_export(source):
        verify_export(folder)
    return source


def verify_loaded(model: Any) -> None:
    """Check the export that the user has loaded a model from. Only once: they may save over it later."""
    if not vars(model).get(_VERIFIED) and model.name_or_path and Path(model.name_or_path).is_dir():
        verify_export(model.name_or_path)
    vars(model)[_VERIFIED] = True


def _download_export(name: str) -> Path | None:
    """Fetch all that the manifest of a hub repository lists. None if it has none, or cannot be reached."""
    try:
        if not isinstance(try_to_load_from_cache(name, MANIFEST), str | None):
            return None  # known to have none. Asking again would wait long for a hub that is down.
        folder = Path(hf_hub_download(name, MANIFEST)).parent
    except (EntryNotFoundError, OSError, ValueError):  # loading it will name any fault
        return None
    manifest = ExportManifest.find(folder)
    for file in progress_bar(manifest.files if manifest else (), desc="Downloading", unit="file"):
        with explaining_failure("files", name), suppress(EntryNotFoundError):  # the check names a missing one
            hf_hub_download(name, file, revision=folder.name)
    return folder


def _base_source(source: str) -> str:
    """The model that a LoRA adapter folder belongs to; any other source is its own base."""
    if not (Path(source) / _ADAPTER).exists():
        return source
    base = read_json(Path(source) / _ADAPTER).get("base_model_name_or_path")
    if not isinstance(base, str) or not base:
        raise UserError(
            f"The adapter {source} names no base model. Set base_model_name_or_path in {_ADAPTER}."
        )
    return model_source(base)


@contextmanager
def explaining_failure(what: str, name: str) -> Iterator[None]:
    transformers.logging.disable_progress_bar()
    try:
        yield
    except (torch.OutOfMemoryError, UserError):
        raise
    except ImportError as error:
        raise UserError(
            f"{name} needs a package that is not installed. {' '.join(str(error).split())}"
        ) from error
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{name} needs its own Python code to load. If you trust it, add --trust-remote-code."
            ) from error
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        fix = "Check its files." if Path(name).is_dir() else "Check --model; a gated model needs HF_TOKEN."
        raise UserError(f"Cannot load the {what} of {name}: {cause}. {fix}") from error


def load_config(options: ModelOptions) -> PreTrainedConfig:
    source = _base_source(model_source(options.model))
    with explaining_failure("config", options.model):
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=options.trust_remote_code)
    return cast(PreTrainedConfig, config)


def load_tokenizer(options: ModelOptions) -> PreTrainedTokenizerBase:
    source = model_source(options.model)
    if not (Path(source) / "tokenizer_config.json").exists():
        source = _base_source(source)
    with explaining_failure("tokenizer", options.model):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source, trust_remote_code=options.trust_remote_code
        )
    # Given no files, transformers makes a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise UserError(
            f"{options.model} has no tokenizer. Save one into it with `tokenizer.save_pretrained`."
        )
    return cast(PreTrainedTokenizerBase, tokenizer)


def load_model(options: ModelOptions) -> PreTrainedModel:
    """The model on the CPU, in evaluation mode. Its weights are mapped, or else copied as `host` has room."""
    source, config = model_source(options.model), load_config(options)
    base = _base_source(source)
    weights_source(base)
    if base == source:
        model = next(_loaded(config, base, options))
    else:
        require_dense(config)
        log.info("Merging the adapter %s into %s.", source, base)
        with explaining_failure("adapter", options.model):
            revision = read_json(Path(source) / _ADAPTER).get("revision")
            model = merge_adapter(source, _loaded(config, base, options, revision))
    return cast(PreTrainedModel, model.eval().requires_grad_(False))


def _auto_classes(config: PreTrainedConfig) -> list[Any]:
    """The classes that can load this model. The first leaves out the vision tower, where transformers can."""
    if config.is_encoder_decoder:
        raise UserError(
            f"{config.name_or_path} is an encoder-decoder model ({config.model_type}), whose decoder does "
            "not work alone. Give a causal language model."
        )
    remote = getattr(config, "auto_map", {})
    kinds = {
        transformers.AutoModelForCausalLM: transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.AutoModelForImageTextToText: transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    }
    if classes := [x for x, known in kinds.items() if type(config) in known or x.__name__ in remote]:
        return classes
    raise UserError(
        f"transformers has no class that generates text with {config.name_or_path} ({config.model_type}). "
        "Give a causal language model or a vision-language model."
    )


def _loaded(
    config: PreTrainedConfig, source: str, options: ModelOptions, revision: Any = None
) -> Iterator[Any]:
    """The model as each class that finds all its weights in the files. There is at least one."""
    faults, classes = [], _auto_classes(config)
    for kind in classes:
        with explaining_failure("weights", options.model), loading_within_memory():
            model, info = kind.from_pretrained(
                source,
                revision=revision or "main",
                dtype=options.dtype,
                trust_remote_code=options.trust_remote_code,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # refused below, once the likelier causes are ruled out
            )
            if not _quantization(model.config) and (folder := source_folder(model)):
                require_plain_weights(stored_tensors(folder, model), model)
        if fault := _fault(model, info):
            faults.append(fault)
        else:
            yield model
    if len(faults) == len(classes):
        raise UserError(f"{options.model} {faults[0]}")


def _fault(model: Any, info: dict[str, Any]) -> str | None:
    if getattr(model, "peft_config", None):
        return "has an adapter that is not merged. Give a local adapter folder whose base is a plain model."
    if missing := sorted(info["missing_keys"]):
        if len(unknown := sorted(info["unexpected_keys"])) >= len(missing) / 2:
            return (
                f"stores its weights under names that transformers does not load, such as {unknown[0]}, and "
                f"so lacks {missing[0]}. Give a causal language model that stock transformers can load."
            )
        return (
            f"lacks {len(missing)} of a causal language model's weights, such as {missing[0]}. Check that "
            "the download is complete."
        )
    for name, stored, wanted in sorted(info["mismatched_keys"]):
        return (
            f"stores {name} as {list(stored)}, and its config.json asks for {list(wanted)}. Check that the "
            "config belongs to these weights."
        )
    return None


def empty_model(config: PreTrainedConfig, trust_remote_code: bool = False) -> PreTrainedModel:
    """The model's shapes, with no weights."""
    with explaining_failure("architecture", str(config.name_or_path)), torch.device("meta"):
        model = _auto_classes(config)[0].from_config(
            copy.deepcopy(config), trust_remote_code=trust_remote_code
        )
    return cast(PreTrainedModel, model)


def _quantization(config: PreTrainedConfig) -> Any:
    found = (getattr(x, "quantization_config", None) for x in (config, config.get_text_config(decoder=True)))
    return next(filter(None, found), None)


def require_dense(config: PreTrainedConfig) -> None:
    if not (quantization := _quantization(config)):
        return
    method = (quantization if isinstance(quantization, dict) else vars(quantization)).get("quant_method")
    fix = "Unpack it with `maskllm export --format hf`" if method == "maskllm" else "Start from the original"
    raise UserError(f"{config.name_or_path} is already quantized or packed ({method}). {fix}.")


def pick_device(options: ModelOptions) -> torch.device:
    if options.device == "cuda" and not torch.cuda.is_available():
        raise UserError("--device cuda was asked for, but torch finds no GPU. See `maskllm doctor`.")
    if options.device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def max_positions(config: PreTrainedConfig) -> int | None:
    """The longest window that the config allows, if any. `fit_samples` also tries the window on the model."""
    text = config.get_text_config(decoder=True)
    limits = [getattr(text, "max_position_embeddings", None)]
    limits += [
        value
        for key, value in vars(text).items()
        if _LIMIT.fullmatch(key) and (hasattr(type(text), key) or not limits[0])
    ]
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)


def window_length(config: PreTrainedConfig, seq_len: int | None) -> int:
    limit = max_positions(config)
    if seq_len is None:
        return min(DEFAULT_WINDOW, limit or DEFAULT_WINDOW)
    if limit and seq_len > limit:
        raise UserError(f"--seq-len {seq_len} is beyond the model's {limit} positions. Use {limit} or less.")
    return seq_len
