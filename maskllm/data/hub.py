"""Data sets on the Hugging Face hub, streamed through `datasets`."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from maskllm.config.data import TextOptions
from maskllm.data import streams
from maskllm.data.documents import Broken, Problem, Record
from maskllm.data.fields import Fields
from maskllm.data.parts import Item, to_documents
from maskllm.errors import UserError


@dataclass(frozen=True)
class HubShard:
    """One of the files of a data set. It is fetched as it is read, and not kept on disk."""

    dataset: tuple[str, str | None, str]  # name, config, split
    index: int
    size: int = 1
    position: int = 0

    @property
    def name(self) -> str:
        return f"{':'.join(part or '' for part in self.dataset)}, shard {self.index}"

    def identity(self) -> str:
        return self.name

    def read(self, options: TextOptions, verbatim: bool = False) -> Generator[Item, None, None]:
        fields = Fields(options.text_field, options.prompt_field)
        try:
            yield from to_documents(self._records(), fields, self.name, "row")
        except Broken as error:
            yield Problem(f"{self.name}, row {error.line}: {error}.")
        except UserError as error:
            yield Problem(str(error) if self.dataset[0] in str(error) else f"{self.name}: {error}", "fatal")

    def _records(self) -> Iterator[Record]:
        whole, row = _stream(*self.dataset), 1
        try:
            for value in whole.shard(whole.num_shards, self.index):
                yield Record(row, value)
                row += 1
        except (ValueError, EOFError) as error:
            raise Broken(streams.damage(error), row) from error
        except Exception as error:  # the network, in any of its libraries: never a reason to skip a shard
            raise UserError(f"Cannot read {self.name}: {error}. Run the command again to go on.") from error


def hub_shards(spec: str) -> list[HubShard]:
    """The shards of NAME[:CONFIG[:SPLIT]]. Nothing but the list of files is fetched."""
    name, config, split = [*spec.split(":", 2), "", ""][:3]
    dataset = (name, config or ("en" if name == "allenai/c4" else None), split or "train")
    return [HubShard(dataset, index) for index in range(_stream(*dataset).num_shards)]


@cache
def _stream(name: str, config: str | None, split: str) -> Any:
    try:
        import datasets
    except ImportError:
        raise UserError(f"{name} is no file or folder. For a hub data set, pip install datasets.") from None

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # else it reports each load, of local files too, to S3
    try:
        return datasets.load_dataset(name, config, split=split, streaming=True)
    except Exception as error:
        raise UserError(
            f"{name} is no file, and cannot be loaded as a data set: {' '.join(str(error).split())[:300]} "
            "Check the path, or name a hub data set as NAME[:CONFIG[:SPLIT]]."
        ) from error
