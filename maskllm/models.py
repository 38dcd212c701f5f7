"""Loading Hugging Face models and tokenizers, with clear refusals."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from safetensors import SafetensorError
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from maskllm.config.common import ModelOptions
from maskllm.errors import UserError
from maskllm.files import read_json
from maskllm.manifest import verify_packed
from maskllm.storage import Location, is_url

log = logging.getLogger(__name__)

DEFAULT_WINDOW = 2048
_ADAPTER = "adapter_config.json"


def model_source(name: str) -> str:
    """What to hand to `from_pretrained`: a local folder or a hub name."""
    if is_url(name):
        return str(Location(name).fetch())
    path = Path(name).expanduser()
    if path.is_dir():
        if (path / "config.json").exists() or (path / _ADAPTER).exists():
            return str(path)
        hint = f"Did you mean {path / 'model'}?" if (path / "model").is_dir() else "Check --model."
        raise UserError(f"{name} is not a model folder: it has no config.json. {hint}")
    if path.exists():
        raise UserError(f"{name} is a file. Give --model the folder that holds config.json and the weights.")
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or Path(name.split("/")[0]).is_dir():
        raise UserError(f"The model folder {name} does not exist. Check --model.")
    return name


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
def _loading(what: str, name: str) -> Iterator[None]:
    transformers.logging.disable_progress_bar()
    try:
        yield
    except torch.OutOfMemoryError:
        raise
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
    with _loading("config", options.model):
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=options.trust_remote_code)
    return cast(PreTrainedConfig, config)


def load_tokenizer(options: ModelOptions) -> PreTrainedTokenizerBase:
    source = model_source(options.model)
    if not (Path(source) / "tokenizer_config.json").exists():
        source = _base_source(source)
    with _loading("tokenizer", options.model):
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
    """The model on the CPU, in evaluation mode. In its stored dtype the weights are mapped, not copied."""
    source = model_source(options.model)
    base = _base_source(source)
    verify_packed(Path(base))
    with _loading("weights", options.model):
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            base, dtype=options.dtype, trust_remote_code=options.trust_remote_code, output_loading_info=True
        )
        model, info = loaded
        if missing := sorted(info["missing_keys"]):
            raise UserError(
                f"{options.model} lacks {len(missing)} of a causal language model's weights, such as "
                f"{missing[0]}. Check that the download is complete."
            )
        if base != source:
            model = _merge_adapter(model, source)
    return cast(PreTrainedModel, model.eval().requires_grad_(False))


def _merge_adapter(base: PreTrainedModel, folder: str) -> Any:
    from peft import PeftModel

    require_dense(base.config)
    log.info("Merging the adapter %s into %s.", folder, base.name_or_path)
    return PeftModel.from_pretrained(base, folder, torch_device="cpu").merge_and_unload()


def empty_model(config: PreTrainedConfig, trust_remote_code: bool = False) -> PreTrainedModel:
    """The model's shapes, with no weights."""
    with _loading("architecture", str(config.name_or_path)), torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
    return cast(PreTrainedModel, model)


def require_dense(config: PreTrainedConfig) -> None:
    quantization = getattr(config, "quantization_config", None)
    if not quantization:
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
    """The longest window that the model takes; None where it has no limit, as with ALiBi."""
    limit: int | None = getattr(config.get_text_config(), "max_position_embeddings", None)
    return limit


def window_length(config: PreTrainedConfig, seq_len: int | None) -> int:
    limit = max_positions(config)
    if seq_len is None:
        return min(DEFAULT_WINDOW, limit or DEFAULT_WINDOW)
    if limit and seq_len > limit:
        raise UserError(f"--seq-len {seq_len} is beyond the model's {limit} positions. Use {limit} or less.")
    return seq_len
