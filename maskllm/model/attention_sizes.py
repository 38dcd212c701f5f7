"""The sizes of a model's attention, from its config. They may differ between layers, as Gemma 4's do."""

import math
import re
from collections.abc import Sequence
from typing import Any


def common_heads(config: Any) -> int:
    """The greatest divisor of every layer's count of heads."""
    return math.gcd(*map(_heads, _layers(config))) or 1


def common_key_value_heads(config: Any) -> int:
    return math.gcd(*map(_key_value_heads, _layers(config))) or 1


def cached_values(config: Any) -> int:
    """The keys and values that one token leaves in all layers."""
    return sum(2 * _key_value_heads(layer) * _head_width(layer) for layer in _layers(config))


def repeated_values(config: Any) -> int:
    """What one token's keys and values grow by in all layers, if each query head gets a copy."""
    return sum(2 * _heads(layer) * _head_width(layer) for layer in _layers(config)) - cached_values(config)


def attention_spans(config: Any) -> tuple[float, ...]:
    """How many tokens each layer looks back at, or one figure for all. A recurrent layer has 0."""
    text = config.get_text_config()
    window = getattr(text, "sliding_window", None) or getattr(text, "attention_chunk_size", None) or math.inf
    return tuple(
        0 if re.search("linear|mamba|conv", kind) else math.inf if "full" in kind else window
        for kind in getattr(text, "layer_types", None) or [""]
    )


def _layers(config: Any) -> Sequence[Any]:
    text = config.get_text_config()
    return text.per_layer_config if hasattr(text, "num_hidden_layers") else ()


def _heads(layer: Any) -> int:
    return getattr(layer, "num_attention_heads", 1)


def _key_value_heads(layer: Any) -> int:
    return getattr(layer, "num_key_value_heads", None) or _heads(layer)


def _head_width(layer: Any) -> int:
    return int(getattr(layer, "head_dim", None) or layer.hidden_size // _heads(layer))
