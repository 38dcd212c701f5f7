"""A folder of generated text: numbered JSON Lines files, and a hidden record of those that are whole."""

import json
import logging
import math
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeAlias

from maskllm.config.data import DataOptions
from maskllm.config.generate import GenerationOptions
from maskllm.data import sources_fingerprint
from maskllm.errors import UserError
from maskllm.generation.part_writer import GenerationJob, PartWriter, WrittenPart, job_for
from maskllm.io.files import check_version
from maskllm.io.progress import progress_bar
from maskllm.io.storage import Location
from maskllm.model.fingerprint import files_fingerprint

log = logging.getLogger(__name__)

VERSION = 1
RECORD = ".generated.json"  # hidden, so that --data does not read it as text
MOST_DOCUMENTS = 4096  # in a part: enough to keep a GPU busy, and the most that a kill can cost

Parts: TypeAlias = Generator[WrittenPart, None, None]
Write: TypeAlias = Callable[[GenerationJob, range], Parts]  # gives these parts in order, until it is closed


@dataclass
class Generated:
    made_from: dict[str, Any]
    documents_per_part: int
    parts: list[list[int]] = field(default_factory=list)  # the documents, tokens and bytes of each

    @property
    def documents(self) -> int:
        return sum(part[0] for part in self.parts)

    @property
    def tokens(self) -> int:
        return sum(part[1] for part in self.parts)


def in_place(assignment: GenerationJob, parts: range) -> Parts:
    yield from map(PartWriter(assignment), parts)


def made_from(options: GenerationOptions) -> dict[str, Any]:
    """All that decides the text, by the flag that sets it."""
    return {
        "--model": files_fingerprint(options.model),
        "--prompts": sources_fingerprint(DataOptions(data=options.prompts)),
        "--seed": options.seed,
        "--seq-len": options.seq_len,
    }


class Generation:
    """Making one does the quick checks, and writes nothing. A larger `tokens` adds to a finished folder."""

    def __init__(
        self, options: GenerationOptions, out: Location, tokens: int, assignment: GenerationJob | None = None
    ) -> None:
        out.require_output(RECORD)
        self._out, self._tokens, assignment = out, tokens, assignment or job_for(options)
        documents = min(MOST_DOCUMENTS, math.ceil(tokens / assignment.limit / 2))
        self.done = self._resumed(Generated(made_from(options), documents))
        self._assignment = replace(assignment, documents=self.done.documents_per_part)

    @property
    def finished(self) -> bool:
        return self.done.tokens >= self._tokens

    def run(self, write: Write = in_place) -> Generated:
        done, task = self.done, self._assignment
        if done.parts and not self.finished:
            log.info("Resuming after the %s tokens in %s.", f"{done.tokens:,}", self._out)
        shape: dict[str, Any] = {"desc": "Generating", "unit": " tokens", "unit_scale": True}
        shape |= {"mininterval": 0, "miniters": 0, "smoothing": 0}  # parts come in bursts, minutes apart
        with progress_bar(total=self._tokens, initial=min(done.tokens, self._tokens), **shape) as bar:
            while not self.finished:
                # The model may end its documents early, so ask for far more parts than full ones would take.
                ahead = 16 * math.ceil((self._tokens - done.tokens) / (task.documents * task.limit))
                before = done.tokens
                with closing(write(task, range(len(done.parts), len(done.parts) + ahead))) as parts:
                    while not self.finished and (part := next(parts, None)):
                        self._add(part)
                        bar.update(min(done.tokens, self._tokens) - bar.n)
                if done.tokens == before:
                    raise UserError(f"{task.options.model} ends every text at once. Give other --prompts.")
        return done

    def _add(self, part: WrittenPart) -> None:
        if not self.done.parts:
            self._save()  # first, since it shows that the folder is ours
        _file(self._out, len(self.done.parts)).write_bytes(part.lines)
        self.done.parts.append([part.documents, part.tokens, len(part.lines)])
        self._save()

    def _save(self) -> None:
        (self._out / RECORD).write_bytes(json.dumps({"version": VERSION, **asdict(self.done)}).encode())

    def _resumed(self, new: Generated) -> Generated:
        if not (self._out / RECORD).exists():
            return new
        earlier = _recorded(self._out)
        if changed := [flag for flag, value in new.made_from.items() if value != earlier.made_from.get(flag)]:
            raise UserError(f"{self._out} holds text made with another {changed[0]}. Choose another --out.")
        return earlier


def read_parts(out: Location) -> list[bytes]:
    return [_file(out, index).read_bytes() for index in range(len(_recorded(out).parts))]


def _file(out: Location, part: int) -> Location:
    return out / f"part-{part:05}.jsonl"


def _recorded(out: Location) -> Generated:
    record = out / RECORD
    try:
        stored = json.loads(record.read_bytes())
        check_version(str(record), stored.pop("version", None), VERSION)
        earlier = Generated(**stored | {"made_from": dict(stored["made_from"])})
        sizes = [size for _, _, size in earlier.parts]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError(f"{record} is damaged ({error}). Choose another --out.") from error
    for index, size in enumerate(sizes):
        if not (file := _file(out, index)).exists() or file.size() != size:
            raise UserError(f"{file} is missing or was changed. Choose another --out.")
    return earlier
