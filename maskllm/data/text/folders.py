"""Which files of a folder or a glob are data."""

import fnmatch
import glob
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import filterfalse

from maskllm.data import manifest
from maskllm.data.text.hub import saved_files
from maskllm.data.text.text_file import format_of, stem_of
from maskllm.errors import UserError
from maskllm.io.storage import Location, is_url
from maskllm.io.terminal import printable, some

log = logging.getLogger(__name__)

_STRAY = re.compile(
    r"(readme|licen[cs]e|copying|notice|notes|changelog|citation|requirements|manifest|meta(data)?|state|"
    r"dataset_(infos?|dict)|(md5|sha\d+)sums?|checksums?)(\.\w+)?",
    re.IGNORECASE,
)
_OUTPUTS = {*manifest.RECORDS, "config.yaml", "mask.safetensors"}
_HELD_OUT = re.compile(
    r"(?<![a-z])(test(set|ing)?|val(id(ation)?)?|dev|eval(uation)?|h[eo]ld.?out)(?![a-z])", re.I
)


def files_in(folder: str) -> list[str]:
    return sorted(_walk(folder.rstrip("/"), Location(folder), set()), key=_in_number_order)


def files_matching(pattern: str) -> list[str]:
    return sorted(_matches(pattern), key=_in_number_order)


def _in_number_order(name: str) -> list[str | int]:
    """part2 comes before part10."""
    return [int(run) if index % 2 else run for index, run in enumerate(re.split(r"([0-9]+)", name))]


def _walk(name: str, folder: Location, seen: set[str]) -> Iterator[str]:
    """The files under a folder, less hidden ones and those in folders that we wrote."""
    real = os.path.realpath(str(folder)) if folder.is_local else str(folder)
    children = folder.children()
    if real in seen:
        return
    if seen and any(child.name in _OUTPUTS for child in children):
        yield f"{name}/"  # no file's name, so it is listed as left out
        return
    seen.add(real)
    names = {child.name for child in children}
    if folder.is_local and ("dataset_dict.json" in names or {"state.json", "dataset_info.json"} <= names):
        files = saved_files(name)
        if files and "dataset_dict.json" in names:
            _warn(f"Of the splits that are saved in {name}, only {os.path.dirname(files[0])} is read.")
        yield from files
        return
    for child in children:
        if child.name.startswith((".", "~$", "__MACOSX", "__pycache__")):
            continue
        if child.is_folder():
            yield from _walk(f"{name}/{child.name}", child, seen)
        elif not child.is_local or os.path.isfile(str(child)):
            yield f"{name}/{child.name}"
        elif format_of(child.name):
            link = printable(f"{name}/{child.name}")
            raise UserError(f"{link} is a broken link or no ordinary file. Repair or remove it.")


def _matches(pattern: str) -> Iterator[str]:
    if not is_url(pattern):
        yield from filter(os.path.isfile, glob.glob(os.path.expanduser(pattern), recursive=True))
        return
    folder = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]  # before the first wildcard
    for name in _walk(folder, Location(folder), set()):
        if "**" in pattern or name.count("/") == pattern.count("/"):
            yield from fnmatch.filter([name], pattern.replace("**/", "*"))


def choose_text(word: str, names: list[str], by_pattern: bool) -> list[str]:
    """The data among the files of a folder or a glob."""
    known = [name for name in names if format_of(name)]
    chosen = [name for name in known if not _STRAY.fullmatch(name.rpartition("/")[2])]
    if by_pattern and not _takes_everything(word):
        chosen = names
    if not chosen and len(known) == len(names):
        chosen = known
    if not chosen:
        raise UserError(
            f"{word} {'matches' if by_pattern else 'holds'} no text, JSON, CSV or Parquet file. Check the "
            "path; files with other endings can be named by a glob, such as 'src/**/*.py'."
        )
    if others := sorted(set(names) - set(chosen)):
        _warn(f"Not read as data: {some(others)}.")
    chosen = _less_held_out(chosen)
    stems = Counter(stem_of(name) for name in chosen if format_of(name))
    if copies := [name for name in chosen if format_of(name) and stems[stem_of(name)] > 1]:
        raise UserError(  # text that is read twice can be both learned and tested on
            printable(f"{word} holds files that may be copies: {some(copies)}. Name those to read.")
        )
    return chosen


def _less_held_out(names: list[str]) -> list[str]:
    """Test and validation files are read only if they are asked for by name, or if there are no others."""
    folder = os.path.commonprefix(names).rpartition("/")[0]  # noqa: RUF071 (commonpath mangles URLs)

    def is_held_out(name: str) -> bool:
        return bool(format_of(name) and _HELD_OUT.search(name.removeprefix(folder)))

    held_out = list(filter(is_held_out, names))
    if not held_out or len(held_out) == len(names):
        return names
    _warn(f"Not read, since they look like test or validation files: {some(held_out)}. Name them if needed.")
    return list(filterfalse(is_held_out, names))


@cache  # a command looks at its sources more than once
def _warn(message: str) -> None:
    log.warning("%s", printable(message))


def _takes_everything(pattern: str) -> bool:
    """Whether a glob takes every file of a folder, stray ones too."""
    return pattern.rpartition("/")[2] in ("*", "**", "*.*")
