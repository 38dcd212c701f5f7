"""How users name layers: by a part of the name, by a pattern, or in a list file."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from maskllm.data.text.streams import RawFile, decompressed, detect_encoding
from maskllm.errors import UserError
from maskllm.io import files
from maskllm.io.storage import Location

VERSION = 1
LARGEST_LIST = 1 << 20  # bytes


def matches(entry: str, name: str) -> bool:
    """Whole parts between dots match, so `layers.1` is not `layers.10`. `*` and `[0-3]` are wildcards."""
    return fnmatchcase(f".{name}.", f"*.{entry.strip('.')}.*")


def expand_lists(entries: Sequence[str]) -> list[str]:
    """Replace each entry that is a path (it has a slash, or ends in .txt) by the names in that file."""
    names: list[str] = []
    for entry in entries:
        is_path = "/" in entry or entry.lower().endswith(".txt")
        names += read_list(entry) if is_path else [entry]
    return names


def read_list(path: str | Path) -> list[str]:
    """One name or pattern a line; `#` starts a comment."""
    try:
        with RawFile(Location(path)) as file:
            raw = decompressed(file, LARGEST_LIST).read(LARGEST_LIST + 1)
    except UserError:
        raise
    except Exception as error:  # each decompressor has errors of its own
        raise UserError(f"The layer list {path} is damaged ({error}). Save it again.") from error
    if len(raw) > LARGEST_LIST:
        raise UserError(f"{path} is over 1 MB, too large for a layer list. Give one layer name a line.")
    text = raw.decode(detect_encoding(raw, ""), errors="replace")
    if found := re.search(r"# maskllm layer list, version ([0-9]{1,9})", text):
        files.check_version(f"The layer list {path}", int(found[1]), VERSION)
    names = [name for line in text.splitlines() if (name := line.partition("#")[0].strip())]
    if not names:
        raise UserError(f"{path} names no layer. Give one a line, or leave the file out.")
    for name in names:
        if not re.fullmatch(r"[\w.*?!\[\]-]+", name):
            raise UserError(f"{path} holds {name[:40]!r}, which is no layer name. Give one a line, as UTF-8.")
    return names
