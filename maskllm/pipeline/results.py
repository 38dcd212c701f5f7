"""A run's results. They are made in a folder of their own, and move into place only when they are whole."""

import json
from itertools import count
from typing import Any

from maskllm.evaluation import learned
from maskllm.evaluation.for_run import HELD_OUT, TO_LABEL
from maskllm.io.storage import Location
from maskllm.report.page import EXAMPLES_PAGE
from maskllm.report.run import EXAMPLES

PACKED = "packed"
_PRIVATE = (EXAMPLES_PAGE, EXAMPLES, TO_LABEL, HELD_OUT, learned.FILE_NAME)
# In the order in which they move into place. The last marks the run as finished.
NAMES = ("mask.safetensors", "model", PACKED, *_PRIVATE, "report.html", "report.json")


class Results:
    def __init__(self, root: Location) -> None:
        self.root = root
        self.mask = root / "mask.safetensors"
        self.weights = root / "weights.safetensors"  # trained ones, until the model holds them
        self.model = root / "model"
        self.packed = root / PACKED
        self.report = root / "report.json"

    def is_whole(self) -> bool:
        return all(part.exists() for part in (self.report, self.mask, self.model / "config.json"))

    def move(self, names: list[str], target: Location) -> list[str]:
        """Return the names that were there. A move that was cut off can be repeated."""
        found = [name for name in names if (self.root / name).exists()]
        for name in found:
            (self.root / name).move(target / name)
        return found

    def take_labels(self, earlier: "Results") -> None:
        """What the user wrote into the `earlier` prompts to label stays, and only new prompts are added."""
        try:
            theirs, asked = (_records(earlier.root / name) for name in (TO_LABEL, HELD_OUT))
            done = list(map(_request, theirs))
        except (ValueError, TypeError, AttributeError):  # no longer JSON Lines, so it is kept as earlier work
            return
        if all(record in asked for record in theirs):
            return
        new = [record for record in _records(self.root / TO_LABEL) if _request(record) not in done]
        for name, records in {
            TO_LABEL: theirs + new,
            HELD_OUT: _records(self.root / HELD_OUT) or asked,
        }.items():
            lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
            (self.root / name).write_bytes(lines.encode(errors="backslashreplace"))

    def free_place(self, name: str) -> str:
        """A new folder for finished work that gives way. Only the user deletes those."""
        places = (f"earlier/{name}" + f"-{number}" * (number > 1) for number in count(1))
        return next(place for place in places if not (self.root / place).exists())


def _records(file: Location) -> list[Any]:
    lines = file.read_bytes().splitlines() if file.exists() else []
    return [json.loads(line) for line in lines if line.strip()]


def _request(record: dict[str, Any]) -> Any:
    """Without its label, which is a field beside the prompt or a chat's last turn."""
    turns = record.get("messages", [])
    return record.get("prompt"), turns[:-1] if turns and turns[-1].get("role") == "assistant" else turns
