"""A folder of generated text: numbered JSON Lines files, and a hidden record of those that are whole."""

import hashlib
import logging
import math
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from typing import Any, TypeAlias

from maskllm.config.data import DataOptions
from maskllm.config.generate import GenerationOptions
from maskllm.data import sources_fingerprint
from maskllm.errors import UserError
from maskllm.generation.job import GenerationJob, job_for
from maskllm.generation.part_writer import PartWriter, WrittenPart
from maskllm.io.digest import digest
from maskllm.io.generated import RECORD, Generated, load_generated, part_file
from maskllm.io.progress import progress_bar
from maskllm.io.record import require_made_from
from maskllm.io.storage import Location
from maskllm.model.fingerprint import files_fingerprint
from maskllm.model.loading import load_tokenizer

log = logging.getLogger(__name__)

MOST_DOCUMENTS = 4096  # in a part: enough to keep a GPU busy, and the most that a kill can cost

Parts: TypeAlias = Generator[WrittenPart, None, None]
Write: TypeAlias = Callable[[GenerationJob, range], Parts]  # gives these parts in order, until it is closed


def in_place(job: GenerationJob, parts: range) -> Parts:
    writer = PartWriter(job)
    with closing(writer.engine):
        yield from map(writer, parts)


def made_from(options: GenerationOptions) -> dict[str, Any]:
    """What a run's identity knows of its text. Stored runs hold a digest of it, so it must not change."""
    return {
        "--model": files_fingerprint(options.model),
        "--prompts": sources_fingerprint(DataOptions(data=options.prompts)),
        "--seed": options.seed,
        "--seq-len": options.seq_len,
    }


def _shaped_by(options: GenerationOptions) -> dict[str, Any]:
    """All that decides the text, by the flag that sets it."""
    reading = {
        "--encoding": options.encoding,
        "--text-field": options.text_field,
        "--prompt-field": options.prompt_field,
        "--skip-bad": options.skip_bad,
    }
    model = {"--dtype": options.dtype, "chat template": digest(load_tokenizer(options).chat_template)}
    return made_from(options) | model | (reading if options.prompts else {})


class Generation:
    """Making one does the quick checks, and writes nothing. A larger `tokens` adds to a finished folder.

    With no number of `tokens`, each of the prompts gets one greedy reply. The caller holds the lease of
    `out`, or of the run around it.
    """

    def __init__(self, options: GenerationOptions, out: Location, tokens: int | None) -> None:
        self._out, self._tokens = out, tokens
        given = _shaped_by(options) | {"kind of decoding": "sampled" if tokens else "greedy"}
        earlier = load_generated(out) if (out / RECORD).exists() else Generated(given, 0)
        require_made_from(out, "text", given | earlier.made_from, given)  # version 1 knows fewer flags
        self.done = done = replace(earlier, made_from=given)
        if self.finished:
            return
        if done.engine and options.engine != "auto":
            require_made_from(out, "text", {"--engine": done.engine}, {"--engine": options.engine})
        job = job_for(options, not tokens, done.chat if done.parts else None)
        done.chat = job.chat
        wanted = math.ceil(tokens / job.limit / 2) if tokens else len(job.prompts)
        done.documents_per_part = done.documents_per_part or min(MOST_DOCUMENTS, wanted)
        done.parts_in_all = 0 if tokens else math.ceil(wanted / done.documents_per_part)
        self._job = replace(job, documents=done.documents_per_part)

    @property
    def finished(self) -> bool:
        reached, goal = self._progress()
        return reached >= goal > 0

    def _progress(self) -> tuple[int, int]:
        done = self.done
        return (done.tokens, self._tokens) if self._tokens else (len(done.parts), done.parts_in_all)

    def run(self, write: Write = in_place) -> Generated:
        done, (reached, goal) = self.done, self._progress()
        if done.parts and not self.finished:
            log.info("Resuming after the %s tokens in %s.", f"{done.tokens:,}", self._out)
        shape: dict[str, Any] = {"unit": " tokens", "unit_scale": True} if self._tokens else {"unit": "part"}
        shape |= {"mininterval": 0, "miniters": 0, "smoothing": 0}  # parts come in bursts, minutes apart
        with progress_bar(desc="Generating", total=goal, initial=min(reached, goal), **shape) as bar:
            while not self.finished:
                job, before = self._job, done.tokens
                # The model may end its documents early, so ask for far more parts than full ones would take.
                ahead = 16 * math.ceil((goal - before) / (job.documents * job.limit))
                numbers = range(len(done.parts), done.parts_in_all or len(done.parts) + ahead)
                with closing(write(job, numbers)) as parts:
                    while not self.finished and (part := next(parts, None)):
                        self._add(part)
                        bar.update(min(self._progress()) - bar.n)
                if done.tokens == before:
                    raise UserError(f"{job.options.model} ends every text at once. Give other prompts.")
        return done

    def _add(self, part: WrittenPart) -> None:
        if not self.done.parts:
            self.done.save(self._out)  # first, since it shows that the folder is ours
        (file := part_file(self._out, len(self.done.parts))).write_bytes(part.lines)
        self.done.sha256[file.name] = hashlib.sha256(part.lines).hexdigest()
        self.done.parts.append([part.documents, part.tokens, len(part.lines)])
        self.done.engine = part.engine
        self.done.save(self._out)
