"""Finding the prompts that a model learned from. Even their hashes are private, so they stay in the run."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from maskllm.data.samples.examples import LearnedPrompts
from maskllm.errors import UserError
from maskllm.inference.prompts import asked
from maskllm.inference.replies import Prompt
from maskllm.io.files import cache_folder
from maskllm.io.storage import Location, is_url
from maskllm.report.card import RUN_MARK
from maskllm.report.decision import TAUGHT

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
    ids = re.findall(RUN_MARK.format("([0-9a-f]{16})"), _cards(names))
    pointed = [Location(_pointer(x).read_bytes().decode()) for x in ids if _pointer(x).exists()]
    around = [place for name in names for place in _itself_and_above(name)]
    known = [LearnedPrompts.load(file) for file in _existing(run / FILE_NAME for run in {*around, *pointed})]
    if not known:
        return None if ids else [False] * len(prompts)
    return [any(x in own for x in _spellings(prompt, tokenizer) for own in known) for prompt in prompts]


def was_taught(names: Sequence[str]) -> bool:
    """Whether the run that made a model or mask learned from labels or with the next-token loss."""
    return TAUGHT in _cards(names)


def _spellings(prompt: Prompt, tokenizer: Any) -> Iterator[Sequence[int]]:
    yield prompt.ids
    if prompt.record and prompt.record.prompt:  # with a target, it is learned without the chat template
        yield asked(Prompt(content=prompt.record.prompt), tokenizer, chat=False).ids


def _itself_and_above(name: str) -> list[Location]:
    """A run's model, packed export and mask lie in its folder."""
    if not (is_url(name) or os.path.exists(name)):
        return []
    above = str(Location(name)).rstrip("/").rpartition("/")[0]
    return [Location(name), *([Location(above)] if above and not above.endswith(":/") else [])]


def _cards(names: Sequence[str]) -> str:
    places = [place for name in names for place in _itself_and_above(name)[:1]]
    cards = _existing(place / card for place in places for card in ("README.md", "model/README.md"))
    return "".join(card.read_bytes().decode(errors="replace") for card in cards)


def _existing(files: Iterable[Location]) -> Iterator[Location]:
    for file in files:
        with suppress(OSError, UserError):  # leave to read a model is no leave to read the folder above it
            if file.exists():
                yield file


def _pointer(run_id: str) -> Location:
    return Location(cache_folder() / "runs" / run_id)
