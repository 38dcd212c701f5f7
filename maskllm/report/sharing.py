"""A report is for sharing, and a folder or a bucket can name a customer."""

import glob
import os
import re
from collections.abc import Sequence
from itertools import count
from typing import Any

from maskllm.config import Config

_WORD_START = r"""(?<![^\s'"(])"""
# A path up to its last slash. One in quotes may hold spaces.
_FOLDERS = re.compile(_WORD_START + r"""(?:'[^'\s/]*/(?:[^']*/)?|[^\s'"(]*/)(?=[^/\s])""")
_ROOT = re.compile(r"|\.+|~\w*|\w+:")


def folders_of(*configs: Config) -> tuple[str, ...]:
    """Those that the options name, the longest first. Call this in the user's working folder.

    Only there does the disk tell a relative path from a name on the hub, or from any text with a slash.
    """
    values = [value for config in configs for value in vars(config).values()]
    words = [x for value in values for x in (value if isinstance(value, tuple) else [value])]
    paths = [word for word in words if isinstance(word, str) and _is_path(word)]
    folders = {os.path.dirname(path.rstrip("/")) for path in (*paths, *(config.out for config in configs))}
    return tuple(sorted((x for x in folders if x.strip("/")), key=len, reverse=True))


def without_folders(value: Any, known: Sequence[str] = ()) -> Any:
    """Every path in a text, or in lists and dicts of texts, becomes `.../name`. Markup is our own drawing.

    `known` is from `folders_of`. Other relative paths are found only if they start in the working folder.
    """
    if isinstance(value, list):
        return [without_folders(each, known) for each in value]
    if isinstance(value, dict):
        found: dict[Any, Any] = {}
        for key, each in value.items():
            name = without_folders(key, known)  # two sources may differ only in their folders
            names = (f"{name} ({number})" if number > 1 else name for number in count(1))
            found[next(x for x in names if x not in found)] = without_folders(each, known)
        return found
    if type(value) is not str:
        return value
    for folder in known:
        for spelling in (folder, folder.replace("'", "'\"'\"'")):  # as a command quotes it
            value = re.sub(f"{_WORD_START}{re.escape(spelling)}/", ".../", value)
    return _FOLDERS.sub(_hidden, value)


def _is_path(word: str) -> bool:
    first, slash, _ = word.partition("/")
    return bool(slash and (_ROOT.fullmatch(first) or os.path.isdir(first) or glob.glob(f"{first}/")))


def _hidden(folders: re.Match[str]) -> str:
    first = folders[0].lstrip("'").partition("/")[0]
    is_path = _ROOT.fullmatch(first) or os.path.isdir(first)
    return "'" * folders[0].startswith("'") + ".../" if is_path else folders[0]
