"""Trainers and transformers write paths, URLs and even access tokens into a model's JSON files."""

import json
import re
from pathlib import Path
from typing import Any

from maskllm.io.export_manifest import SETTINGS_FILES
from maskllm.io.files import read_json
from maskllm.model.origin import is_hub_name

_PRIVATE_KEY = re.compile(
    r"(_|base_model_)?name_or_path|((hf|hub|api|access|(use_)?auth)_)?token|.*(api_key|password)"
)
_PLACE_KEY = re.compile(r"(.*_)?(path|dir|folder|file|url|uri|model|tower|dataset|checkpoint)s?")
# These hold the model's own text, in which `/think` is no path.
_TEXT_KEY = re.compile(r".*(_tokens?|_template|_schema)|added_tokens_decoder|stop_strings|id2label")
_PLACE = re.compile(r"(~|\.\.?)?/[^\s/*].*|[A-Za-z]:[\\/].+|[A-Za-z][\w+.-]*://.+")


def drop_private_settings(folder: Path) -> list[str]:
    """Rewrite those of the export's settings files that hold any, and return a notice that names the keys."""
    dropped = []
    for name in SETTINGS_FILES:
        if (folder / name).is_file() and (keys := _drop(settings := read_json(folder / name))):
            write_settings(folder / name, settings)
            dropped.append(f"{', '.join(dict.fromkeys(keys))} from {name}")
    return [f"Removed as private (a path, a URL or a secret): {'; '.join(dropped)}."] if dropped else []


def write_settings(file: Path, settings: dict[str, Any]) -> None:
    """Not as strict JSON: Mamba's configs hold Infinity."""
    file.write_text(json.dumps(settings, indent=2) + "\n")


def _drop(section: Any) -> list[str]:
    if isinstance(section, list):
        return [key for item in section for key in _drop(item)]
    dropped = []
    for key, value in list(section.items()) if isinstance(section, dict) else ():
        if _is_private(key, value):
            dropped.append(key)
            del section[key]
        elif not _TEXT_KEY.fullmatch(key):
            dropped += _drop(value)
    return dropped


def _is_private(key: str, value: Any) -> bool:
    if isinstance(value, list):
        return any(_is_private(key, item) for item in value)
    if not isinstance(value, str) or not value:
        return False
    if _PRIVATE_KEY.fullmatch(key):
        return True
    is_relative_path = _PLACE_KEY.fullmatch(key) and "/" in value and not is_hub_name(value)
    return not _TEXT_KEY.fullmatch(key) and bool(is_relative_path or _PLACE.fullmatch(value))
