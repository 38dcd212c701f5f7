"""Writing a token store: a shard at a time, so that memory is flat and a stopped run goes on."""

from __future__ import annotations

import logging
import math
import shutil
import tempfile
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from maskllm.config.data import TextOptions
from maskllm.data import manifest
from maskllm.data.manifest import RULES, STORE, UNFINISHED, Manifest, Origin, StoredShard
from maskllm.data.text.documents import Problems
from maskllm.data.text.reader import first_document
from maskllm.data.text.sources import Source
from maskllm.data.text.text_file import File, format_of
from maskllm.data.tokens.chunks import Chunk, Reading, encode_chunk
from maskllm.data.tokens.encoder import Encoder
from maskllm.errors import UserError
from maskllm.io.digest import digest
from maskllm.io.files import is_partial
from maskllm.io.progress import progress_bar
from maskllm.io.storage import Location

if TYPE_CHECKING:
    from tqdm import tqdm
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

OUTDATED = (
    "%s was made by an earlier release, which read some chats, prompts and tables differently. It is used as "
    "it is. To get today's tokens, prepare the text again in a new folder."
)
SHARD_TOKENS = 1 << 25  # the most work that a stop can cost

Chunks = Generator[Chunk, None, None]


class StoreWriter:
    """Makes all quick refusals on construction. Unless `finished`, `write` then takes the chunks in order."""

    def __init__(
        self,
        source: Source,
        options: TextOptions,
        tokenizer: PreTrainedTokenizerBase,
        out: Location,
        max_tokens: int | None,
    ) -> None:
        out.require_output(STORE, UNFINISHED)
        self._source, self._options, self._out = source, options, out
        self.finished = (out / STORE).exists()
        record = out / (STORE if self.finished else UNFINISHED)
        earlier = manifest.load(record) if record.exists() else None
        if earlier and self.finished:  # today's rules may read its text in another way, or not at all
            examples = earlier.examples
            chat = earlier.tokenizer.has_template and bool(tokenizer.chat_template)
        else:
            first = first_document(source, options)
            first = first if tokenizer.chat_template else first.without_chat()
            examples, chat = first.is_example, first.messages is not None
        self.encoder = Encoder(tokenizer, chat)
        dtype = "uint16" if self.encoder.vocabulary <= 1 << 16 and not examples else "int32"
        settings = f"{RULES}:{digest(options.text_field, options.prompt_field, options.encoding)}"
        origin = Origin(source.name, settings, max_tokens)
        self.manifest = Manifest(examples, dtype, self.encoder.record(examples), origin)
        self._digests, self._limit = [""], max_tokens or math.inf
        self._first_unchecked = 0

        if earlier:
            difference = self._difference(earlier)
            if difference and self.finished:
                raise UserError(f"{out} holds tokens made {difference}. Choose another --out, or delete it.")
            if not difference and not earlier.shard_fault(out):
                self.manifest = earlier
            elif self.finished:
                raise manifest.damaged(out, "a shard is missing or truncated")
            else:
                log.warning("%s was begun %s, so it starts again.", out, difference or "and has lost a shard")
                self._digests = [""]
            if self.finished and self._is_outdated(earlier):
                log.warning(OUTDATED, out)
        if not self.finished:
            self._require_disk()

    def reading(self) -> Reading:
        """What is left to read."""
        origin = self.manifest.origin
        first = max(0, origin.parts - 1)
        examples, chats = self.manifest.examples, self.manifest.tokenizer.has_template
        return Reading(self._source.parts, self._options, examples, chats, first, origin.items)

    def expected_tokens(self) -> float:
        """A rough count of what is left to tokenise, from the sizes of the files and --max-tokens."""
        tokens = min(sum(part.expected_tokens for part in self._source.parts), self._limit)
        return 0 if self.finished else max(0, tokens - self.manifest.tokens)

    def write(self, chunks: Chunks) -> None:
        origin, total = self.manifest.origin, self.manifest.tokens
        problems = Problems(self._options.skip_bad, origin.skipped)
        starts = [0, *accumulate(part.size for part in self._source.parts)]
        shape = "Tokenising {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        held = _HeldShard(self.manifest.token_type)
        bar: tqdm[None] = progress_bar(total=1.0, bar_format=shape)
        with closing(chunks), closing(held), bar:
            for chunk in chunks:
                full = total + len(chunk.tokens) >= self._limit
                tokens, ends = _cut(chunk, int(self._limit) - total) if full else (chunk.tokens, chunk.ends)
                held.add(tokens, ends + total)
                total += len(tokens)
                origin.parts, origin.items = chunk.part + 1, chunk.items
                for notice in chunk.notices:
                    problems.meet(notice)
                if full:
                    origin.items = -1  # stopped by the limit, so later parts do not matter
                    break
                for problem in chunk.problems:
                    problems.meet(problem)
                origin.skipped = problems.skipped
                if held.tokens >= SHARD_TOKENS:
                    self._publish(held)
                    self.manifest.save(self._out / UNFINISHED)
                read = (starts[chunk.part] + chunk.position) / max(1, starts[-1])
                bar.set_postfix_str(f"{total:,} tokens", refresh=False)
                bar.update(min(1.0, max(read, total / self._limit)) - bar.n)
            if not total:
                raise UserError(
                    f"No tokens came from {self._source.name}. Check it, and --max-tokens if given."
                )
            bar.update(1.0 - bar.n)
            self._publish(held)
        problems.report()
        self.manifest.save(self._out / STORE)
        kept = {manifest.shard_name(index) for index in range(len(self.manifest.shards))}
        for child in self._out.children():  # shards of an earlier attempt on other data, too
            ours = child.name.removesuffix(".tokens").isdigit() and child.name.endswith(".tokens")
            if child.name == UNFINISHED or is_partial(child.name) or (ours and child.name not in kept):
                child.delete()
        self.finished = True

    def _publish(self, held: _HeldShard) -> None:
        origin, shards = self.manifest.origin, self.manifest.shards
        origin.parts_digest = self._digest_of(origin)
        for part in self._source.parts[self._first_unchecked : origin.parts]:
            part.require_unchanged()
        self._first_unchecked = origin.parts - 1  # the last one may be read further
        if not shards:  # marks the folder as ours, and disowns the shards of an earlier attempt
            blank = Origin(origin.data, origin.settings, origin.max_tokens)
            replace(self.manifest, origin=blank).save(self._out / UNFINISHED)
        if held.tokens or held.documents:
            with (self._out / manifest.shard_name(len(shards))).writing_file() as path:
                shards.append(held.move_to(path))

    def _digest_of(self, origin: Origin) -> str:
        for part in self._source.parts[len(self._digests) - 1 : origin.parts]:
            ending = f" {format_of(part.name)}" * (origin.rules > 2)  # which decides how it is read
            self._digests.append(digest(self._digests[-1], part.identity(strict=origin.rules > 1) + ending))
        return self._digests[origin.parts]

    def _is_outdated(self, earlier: Manifest) -> bool:
        """Sound running text reads the same under all rules, unless it is in a table."""
        tables = any(format_of(part.name) == "table" for part in self._source.parts)
        return earlier.origin.rules < RULES and (earlier.examples or tables or earlier.origin.skipped > 0)

    def _difference(self, earlier: Manifest) -> str | None:
        was, now, parts = earlier.origin, self.manifest.origin, len(self._source.parts)
        if earlier.tokenizer.fingerprint != self.manifest.tokenizer.fingerprint:
            return f"with another tokenizer, that of {earlier.tokenizer.name}"
        if was.max_tokens != now.max_tokens:
            return f"with --max-tokens {was.max_tokens}" if was.max_tokens else "without --max-tokens"
        if was.settings.rpartition(":")[2] != now.settings.rpartition(":")[2]:
            return "with another --text-field, --prompt-field or --encoding"
        if was.skipped and not self._options.skip_bad:
            return "with --skip-bad"
        if not self.finished and self._is_outdated(earlier):
            return "by an earlier release, which read it differently"
        grown = self.finished and was.items >= 0 and was.parts < parts
        if grown or was.parts > parts or was.parts_digest != self._digest_of(was):
            return f"from other text ({was.data}, as it was then)"
        return None

    def _require_disk(self) -> None:
        """Refuse only what cannot fit: hardly any file holds less than a token for every 10 bytes."""
        if not self._out.is_local:
            return
        tokens = min(
            sum(part.size for part in self._source.parts if isinstance(part, File)) // 10, self._limit
        )
        needed = (tokens - self.manifest.tokens) * self.manifest.token_type.itemsize
        folder = Path(str(self._out))
        free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
        if needed > free:
            raise UserError(
                f"The tokens of {self._source.name} need at least {needed / 1e6:,.0f} MB, and {self._out} "
                f"has {free / 1e6:,.0f} MB free. Choose another --out, or read less with --max-tokens."
            )


def in_place(writer: StoreWriter) -> Chunks:
    """Tokenise in this process."""
    return (encode_chunk(chunk, writer.encoder) for chunk in writer.reading().chunks())


def _cut(chunk: Chunk, room: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Running text is cut at the very token; an example that does not fit is left out."""
    ends = chunk.ends[chunk.ends <= room] if chunk.examples else np.r_[chunk.ends[chunk.ends < room], room]
    return chunk.tokens[: ends[-1] if len(ends) else 0], ends


class _HeldShard:
    """The shard that is being filled, on local disk."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._dtype = dtype
        self._ends, self._tokens = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self.documents = self.tokens = 0

    def add(self, tokens: NDArray[Any], ends: NDArray[Any]) -> None:
        self._ends.write(ends.astype("<i8").tobytes())
        self._tokens.write(tokens.astype(self._dtype).tobytes())
        self.documents += len(ends)
        self.tokens += len(tokens)

    def move_to(self, path: Path) -> StoredShard:
        with path.open("wb") as file:
            for held in (self._ends, self._tokens):
                held.seek(0)
                shutil.copyfileobj(held, file)
                held.seek(0)
                held.truncate()
        shard = StoredShard(self.documents, self.tokens, Location(path).checksum())
        self.documents = self.tokens = 0
        return shard

    def close(self) -> None:
        self._ends.close()
        self._tokens.close()
