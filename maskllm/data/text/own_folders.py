"""Folders of text that we wrote. A hidden record lists their files, so that a damaged copy is noticed."""

import re
from collections.abc import Iterable

from maskllm.errors import UserError
from maskllm.io import generated, record
from maskllm.io.storage import Location

SELECTION, SELECTION_VERSION = ".selection.json", 2
SELECTED_TEXT = "text.jsonl"

_FILE_NAME = re.compile(r"part-\d{5,}\.jsonl|text\.jsonl")


def is_as_selected(folder: Location) -> bool:
    """Whether the folder's text is the one that its record describes, if it has both."""
    file = folder / SELECTED_TEXT
    if not (file.exists() and (folder / SELECTION).exists()):
        return True
    with record.reading(folder / SELECTION, SELECTION_VERSION, "Restore it.") as (fields, version):
        if version == 1:  # which has no checksum
            return not fields or bool(file.read_bytes().count(b"\n") == fields["documents"])
        return not fields or bool(file.checksum() == fields["sha256"])


def require_whole_copies(paths: Iterable[str]) -> None:
    """Check each folder of ours that holds one of these files."""
    files = (Location(path) for path in paths if _FILE_NAME.fullmatch(path.rpartition("/")[2]))
    for folder in dict.fromkeys(Location(str(file).removesuffix(file.name)) for file in files):
        if (folder / generated.RECORD).exists():
            generated.load_generated(folder)
        if not is_as_selected(folder):
            raise UserError(
                f"{folder / SELECTED_TEXT} was changed or cut short. Copy it again or, if you edited it on "
                f"purpose, delete {folder / SELECTION}."
            )
