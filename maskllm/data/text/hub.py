"""Data sets that the `datasets` library opens: on the Hugging Face hub, or saved to a folder."""

import logging
import math
import os
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

from maskllm.data.text import streams
from maskllm.data.text.arrow_records import ROWS, python_rows
from maskllm.data.text.documents import Broken, Problem, Record
from maskllm.data.text.fields import Fields
from maskllm.data.text.text_file import File, Item, to_documents
from maskllm.errors import UserError
from maskllm.io.digest import digest
from maskllm.io.storage import Location, Stamp

log = logging.getLogger(__name__)

_PAUSES = (5, 15, 45, 120)  # seconds before each new try after a network fault


@dataclass(frozen=True)
class HubShard:
    """One of the files of a data set. It is fetched as it is read, and not kept on disk."""

    dataset: tuple[str, str | None, str]  # name, config, split
    index: int
    size: int = 1
    position: int = 0
    expected_tokens: float = math.inf

    @property
    def name(self) -> str:
        return f"{':'.join(part or '' for part in self.dataset)}, shard {self.index}"

    def identity(self, strict: bool = False) -> str:
        return f"{self.name} {_revision(*self.dataset)}" if strict else self.name

    def require_unchanged(self) -> None:
        """`datasets` reads all shards at the revision that it found first."""

    def read(self, fields: Fields, encoding: str = "", verbatim: bool = False) -> Generator[Item, None, None]:
        try:
            yield from to_documents(self._records(fields), fields, self.name, "row")
        except Broken as error:
            yield Problem(f"{self.name}, row {error.line}: {error}.")
        except UserError as error:
            yield Problem(str(error) if self.dataset[0] in str(error) else f"{self.name}: {error}", "fatal")

    def _records(self, fields: Fields) -> Iterator[Record]:
        """After a network fault the shard is opened again, and the rows that were read are passed over."""
        whole, row, pauses = _stream(*self.dataset), 0, iter(_PAUSES)
        while True:
            tables = whole.shard(whole.num_shards, self.index).with_format("arrow").iter(ROWS)
            try:
                for value in islice(python_rows(tables, fields), row, None):
                    row, pauses = row + 1, iter(_PAUSES)
                    yield Record(row, value)
                return
            except (UserError, Broken, ValueError, EOFError) as error:
                raise streams.damaged(error, row + 1) from error
            except Exception as error:  # the network, in any of its libraries: no reason to skip a shard
                if (pause := next(pauses, None)) is None:
                    raise UserError(
                        f"Cannot read {self.name}: {error}. Run the command again to resume."
                    ) from error
                log.warning("Cannot read %s (%s). Trying again in %d s.", self.name, error, pause)
                time.sleep(pause)


def hub_shards(spec: str) -> list[HubShard]:
    """The shards of NAME[:CONFIG[:SPLIT]]. Nothing but the list of files is fetched."""
    name, config, split = [*spec.split(":", 2), "", ""][:3]
    dataset = (name, config or ("en" if name == "allenai/c4" else None), split or "train")
    return [HubShard(dataset, index) for index in range(_stream(*dataset).num_shards)]


def saved_files(folder: str) -> list[str]:
    """The files of a data set that `save_to_disk` wrote; of several splits, those of the train split."""
    try:
        found = _datasets().load_from_disk(os.path.expanduser(folder))
    except Exception as error:
        raise UserError(f"`datasets` cannot open {folder}: {error}. Restore it, or save it again.") from error
    if not isinstance(found, dict):
        return [f"{folder}/{os.path.basename(file['filename'])}" for file in found.cache_files]
    if "train" not in found and len(found) != 1:
        raise UserError(f"{folder} has the splits {', '.join(found)}. Name one, as in {folder}/SPLIT.")
    return saved_files(f"{folder}/{'train' if 'train' in found else next(iter(found))}")


def _datasets() -> Any:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # else it reports each load, of local files too, to S3
    # Its own second try loses the bytes that the first had decompressed, which then looks like damage.
    datasets.config.STREAMING_READ_MAX_RETRIES = 1
    return datasets


def _revision(name: str, config: str | None, split: str) -> str:
    """The commit that a hub data set is read at, or the content of a local copy's files."""
    files = _builder(name, config).config.data_files[split]
    if not os.path.isdir(name):
        return digest(sorted(set(files.origin_metadata)))
    return _content_of(tuple((path, Location(path).stamp()) for path in files))


@cache
def _content_of(files: tuple[tuple[str, Stamp], ...]) -> str:
    return digest([File(path, Location(path)).identity() for path, _ in files])


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UserError(
            f"{name} is no file, and cannot be loaded as a data set: {' '.join(str(error).split())[:300]} "
            "Check the path, or name a hub data set as NAME[:CONFIG[:SPLIT]]."
        ) from error


@cache
def _builder(name: str, config: str | None) -> Any:
    with _loading(name):
        return _datasets().load_dataset_builder(name, config)


@cache
def _stream(name: str, config: str | None, split: str) -> Any:
    builder = _builder(name, config)
    with _loading(name):
        return builder.as_streaming_dataset(split)
