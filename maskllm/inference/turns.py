"""Where a reply ends."""

from contextlib import suppress
from typing import Any

from transformers import GenerationConfig

from maskllm.config.common import ModelOptions
from maskllm.model import loading


def end_settings(options: ModelOptions) -> list[Any]:
    """The configs that can name a stop token. A model need not have a generation config."""
    found: list[Any] = [loading.load_config(options).get_text_config()]
    with suppress(OSError):
        found.insert(0, GenerationConfig.from_pretrained(loading.model_source(options.model)))
    return found


def stop_tokens(tokenizer: Any, settings: list[Any]) -> list[int]:
    """The tokens that end a reply. A chat model often lists its end of turn beside the end of text."""
    listed = [getattr(source, "eos_token_id", None) for source in (*settings, tokenizer)]
    return list(dict.fromkeys(n for ids in listed for n in ([ids] if isinstance(ids, int) else ids or [])))
