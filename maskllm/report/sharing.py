"""A report is for sharing, and a folder or a bucket can name a customer."""

import os
import re
from itertools import count
from typing import Any

# A path up to its last slash. One in quotes may hold spaces.
_FOLDERS = re.compile(r"""(?<![^\s'"(])(?:'[^'\s/]*/(?:[^']*/)?|[^\s'"(]*/)(?=[^/\s])""")
_ROOT = re.compile(r"|~\w*|\w+:")


def without_folders(value: Any) -> Any:
    """Every path in a text, or in lists and dicts of texts, becomes `.../name`. Markup is our own drawing."""
    if isinstance(value, list):
        return list(map(without_folders, value))
    if isinstance(value, dict):
        found: dict[Any, Any] = {}
        for key, each in value.items():
            name = without_folders(key)  # two sources may differ only in their folders
            names = (f"{name} ({number})" if number > 1 else name for number in count(1))
            found[next(x for x in names if x not in found)] = without_folders(each)
        return found
    return _FOLDERS.sub(_hidden, value) if type(value) is str else value


def _hidden(folders: re.Match[str]) -> str:
    """Only what is on this disk tells a relative path from a name on the hub."""
    first = folders[0].lstrip("'").partition("/")[0]
    is_path = _ROOT.fullmatch(first) or os.path.isdir(first)
    return "'" * folders[0].startswith("'") + ".../" if is_path else folders[0]
