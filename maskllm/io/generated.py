"""The record of a folder of generated text: what made it, and which of its parts are whole."""

from dataclasses import asdict, dataclass, field
from functools import cache
from typing import Any

from maskllm.errors import UserError
from maskllm.io import record
from maskllm.io.storage import Location, Stamp

VERSION = 2
RECORD = ".generated.json"  # hidden, so that --data does not read it as text
_FIX = "Copy the folder again, or generate it anew."


@dataclass
class Generated:
    made_from: dict[str, Any]  # by flag; version 1 has only the model, prompts, seed and length
    documents_per_part: int
    parts: list[list[int]] = field(default_factory=list)  # the documents, tokens and bytes of each
    sha256: dict[str, str] = field(default_factory=dict)  # by a part's name; version 1 has none
    engine: str = ""  # that wrote the last part
    parts_in_all: int = 0  # where each prompt is answered once
    chat: bool = True  # whether a chat template is used where there is one, as version 1 always did

    @property
    def documents(self) -> int:
        return sum(part[0] for part in self.parts)

    @property
    def tokens(self) -> int:
        return sum(part[1] for part in self.parts)

    def save(self, folder: Location) -> None:
        record.write(folder / RECORD, VERSION, asdict(self))


def part_file(folder: Location, part: int) -> Location:
    return folder / f"part-{part:05}.jsonl"


def load_generated(folder: Location) -> Generated:
    """Refuses a folder that has lost a part, or some of one."""
    with record.reading(folder / RECORD, VERSION, _FIX) as (fields, _):
        found = Generated(dict(fields.pop("made_from")), **fields)
        sizes = [size for _, _, size in found.parts]
    for index, size in enumerate(sizes):
        is_there = (file := part_file(folder, index)).exists() and file.size() == size
        if not is_there or (
            file.name in found.sha256 and _sha256(file, file.stamp()) != found.sha256[file.name]
        ):
            raise UserError(f"{file} is missing or was changed. {_FIX}")
    return found


@cache  # a command opens its sources several times
def _sha256(file: Location, stamp: Stamp) -> str:
    return file.checksum()
