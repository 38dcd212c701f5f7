"""Folders of text that we wrote. A hidden record lists their files, so that a damaged copy is noticed."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from maskllm.errors import UserError
from maskllm.io import record
from maskllm.io.storage import Location

GENERATED, GENERATED_VERSION = ".generated.json", 1
SELECTION, SELECTION_VERSION = ".selection.json", 2
SELECTED_TEXT = "text.jsonl"

_FILE_NAME = re.compile(r"part-\d{5,}\.jsonl|text\.jsonl")
_FIX = "Copy the folder again, or make it again with another --out."


class DamagedCopy(UserError):
    """A file is not as its folder's record says."""


def checksum(file: Location) -> str:
    with file.open() as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[arg-type]


def require_whole(folder: Location, only: Collection[str] | None = None) -> None:
    """Check the files that the folder's record lists, or `only` some. With no record, any folder passes."""

    def check(name: str, kept: Location, measure: Callable[[Location], object], recorded: object) -> None:
        file = folder / name
        if (only is None or name in only) and not (file.exists() and measure(file) == recorded):
            fault = "was changed or cut short" if file.exists() else "is missing"
            raise DamagedCopy(f"{file} {fault}. {_FIX} If you edited the folder on purpose, delete {kept}.")

    if (kept := folder / GENERATED).exists():
        with record.reading(kept, GENERATED_VERSION, _FIX) as (fields, _):
            for index, part in enumerate(fields["parts"]):
                check(f"part-{index:05}.jsonl", kept, Location.size, part[2])
    if (kept := folder / SELECTION).exists():
        with record.reading(kept, SELECTION_VERSION, _FIX) as (fields, version):
            if version == 1 and fields:
                check(SELECTED_TEXT, kept, lambda file: file.read_bytes().count(b"\n"), fields["documents"])
            elif fields:
                check(SELECTED_TEXT, kept, checksum, fields["sha256"])


def require_whole_copies(paths: Iterable[str], named: bool) -> None:
    """Check each folder of ours among these files. If they were `named`, its others may be missing."""
    folders = defaultdict(set)
    for file in (Location(path) for path in paths if _FILE_NAME.fullmatch(path.rpartition("/")[2])):
        folders[str(file).removesuffix(file.name)].add(file.name)
    for folder, names in folders.items():
        require_whole(Location(folder), names if named else None)
