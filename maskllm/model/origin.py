"""Naming the model that something was made from, in files that are meant to be shared."""

import re
from pathlib import Path

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_CACHE = re.compile(r".*/models--([\w.-]+?)--([\w.-]+)/snapshots/\w+/?")


def is_hub_name(name: str) -> bool:
    return HUB_NAME.fullmatch(name) is not None and not Path(name.partition("/")[0]).exists()


def shareable_name(name: str) -> str:
    """A hub model's name. Of a path or URL only the last part, in a form unlike a hub name: `.../tuned`."""
    if cached := _HUB_CACHE.fullmatch(name):
        return f"{cached[1]}/{cached[2]}"
    if is_hub_name(name) or not ("/" in name or HUB_NAME.fullmatch(name)):
        return name
    return f".../{Path(name).name or Path(name).absolute().name}"
