"""Finding the prompts that a model learned from. Even their hashes are private, so they stay in the run."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from maskllm.data import LearnedPrompts
from maskllm.errors import UserError
from maskllm.inference.prompts import asked
from maskllm.inference.replies import Prompt
from maskllm.io.storage import Location, is_url
from maskllm.report.card import RUN_MARK

FILE_NAME = "learned-prompts.private"


def record_learned(learned: LearnedPrompts, folder: Location, run: Location) -> str:
    """Write them to `folder`, from where they go to `run`. Return the id by which an export names the run."""
    if not len(learned.hashes):
        return ""
    learned.save(folder / FILE_NAME)
    run_id = hashlib.sha256(learned.hashes.tobytes()).hexdigest()[:16]
    with suppress(OSError, UserError):  # a home folder that cannot be written must not cost a finished run
        _pointer(run_id).write_bytes(str(run).encode())
    return run_id


def were_learned(prompts: Sequence[Prompt], tokenizer: Any, names: Sequence[str]) -> list[bool] | None:
    """`names` are a model and its mask. None if their run learned from prompts, and cannot be found."""
    ids = [run_id for name in names for run_id in _run_ids(name)]
    pointed = [Location(_pointer(x).read_bytes().decode()) for x in ids if _pointer(x).exists()]
    around = [place for name in names for place in _places(name)]
    file = next((run / FILE_NAME for run in (*around, *pointed) if (run / FILE_NAME).exists()), None)
    if file is None:
        return None if ids else [False] * len(prompts)
    learned = LearnedPrompts.load(file)
    return [any(ids in learned for ids in _spellings(prompt, tokenizer)) for prompt in prompts]


def _spellings(prompt: Prompt, tokenizer: Any) -> Iterator[Sequence[int]]:
    yield prompt.ids
    if prompt.record and prompt.record.prompt:  # with a target, it is learned without the chat template
        yield asked(Prompt(content=prompt.record.prompt), tokenizer, chat=False).ids


def _places(name: str) -> list[Location]:
    """A run, or its model, packed export or mask."""
    if not (is_url(name) or os.path.exists(name)):
        return []
    path = str(Location(name)).rstrip("/")
    above = path.rpartition("/")[0]
    return [Location(x) for x in (path, above) if x and not x.endswith(":/") and not os.path.isfile(x)]


def _run_ids(name: str) -> Iterator[str]:
    for card in (place / "README.md" for place in _places(name)[:1]):
        if card.exists():
            yield from re.findall(
                RUN_MARK.format("([0-9a-f]{16})"), card.read_bytes().decode(errors="replace")
            )


def _pointer(run_id: str) -> Location:
    return Location(
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "maskllm/runs" / run_id
    )
