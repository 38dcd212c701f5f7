"""Between Python arguments and the commands' options: keywords become a config, and errors name keywords."""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from maskllm.config import Config
from maskllm.config.file import find_config, read_config, suggestion
from maskllm.config.schema import Options, options_of
from maskllm.errors import UserError
from maskllm.io.scratch import Scratch

if TYPE_CHECKING:
    from datasets import Dataset

PathLike: TypeAlias = str | os.PathLike[str]
Data: TypeAlias = "PathLike | Dataset | Sequence[PathLike | Dataset | float]"

# A shell command in backticks keeps its flags.
_FLAG = re.compile(r"`\w+ [^`]*`|(?<![\w/-])--(no-)?([a-z][a-z0-9-]*)(?: ([\w:.-]*\w))?")


@contextmanager
def configured(
    sections: Sequence[type[Options]],
    data: Data,
    texts: Iterable[str] | None,
    options: dict[str, Any],
    without: Sequence[str],
    file: PathLike | None = None,
) -> Iterator[Config]:
    """Text in memory is written to a file for the block, so that the same code reads all text."""
    known = {name for section in sections for name in options_of(section)} - set(without)
    for name in options.keys() - known:
        raise UserError(f"There is no option {name} here.{suggestion(name, known)}")
    with naming_arguments(), Scratch() as scratch:
        if texts is not None:
            if data:
                raise UserError("Both data and texts are given. Give one of them.")
            with (data := Path(scratch, "texts.jsonl")).open("w", encoding="utf-8") as lines:
                documents = [texts] if isinstance(texts, str) else texts
                lines.writelines(json.dumps({"text": text}) + "\n" for text in documents)
        stored = read_config(find_config(os.fspath(file))) if file else {}
        values = {name: stored[name] for name in stored.keys() & known} | options
        for name, value in (values | ({} if data == () else {"data": data})).items():
            items = enumerate(value if isinstance(value, list | tuple) else [value])
            words = [_word(item, name, Path(scratch, f"{name}-{index}.parquet")) for index, item in items]
            values[name] = words if isinstance(value, list | tuple) else words[0]
        yield Config(**values)  # type: ignore[arg-type]


def _word(value: Any, name: str, path: Path) -> Any:
    datasets = sys.modules.get("datasets")  # whoever holds a data set has imported this
    if datasets and isinstance(value, datasets.Dataset):
        value.to_parquet(path)
        return path
    if datasets and isinstance(value, dict | datasets.IterableDataset):
        raise UserError(f"{name} takes one datasets.Dataset, not a {type(value).__name__}. Give one split.")
    if hasattr(value, "parameters"):
        raise UserError(f"{name} takes a name or a folder here. For a model in memory, use maskllm.learn.")
    return value


@contextmanager
def naming_arguments() -> Iterator[None]:
    """Messages name flags. Python's callers read `seq_len=256` for `--seq-len 256`."""
    try:
        yield
    except UserError as error:
        error.args = (_FLAG.sub(_as_argument, str(error)),)
        raise


def _as_argument(found: re.Match[str]) -> str:
    negated, flag, word = found.groups()
    option = options_of(Config).get((flag or "").replace("-", "_"))
    if option is None:
        return "config" + found[0].removeprefix("--config") if flag == "config" else found[0]
    rest = f" {word}" if word else ""
    if option.kind is bool:
        return f"{option.name}={not negated}{rest}"
    if word and (word[0].isdigit() or word in option.choices):
        return f"{option.name}={word!r}" if option.kind is str else f"{option.name}={word}"
    return option.name + rest
