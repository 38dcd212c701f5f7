"""What the words after --data stand for."""

import glob
import math
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from maskllm.data import manifest
from maskllm.data.text.folders import choose_text, files_in, files_matching
from maskllm.data.text.hub import HubShard, hub_shards
from maskllm.data.text.own_folders import require_whole_copies
from maskllm.data.text.text_file import File, format_of
from maskllm.errors import UserError
from maskllm.io.storage import Location

_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+", re.ASCII)

Part = File | HubShard


@dataclass(frozen=True)
class Source:
    name: str  # for tokens, the store's folder or the Megatron prefix
    kind: Literal["text", "store", "megatron"]
    parts: tuple[Part, ...] = ()
    weight: float | None = None  # None in all sources: each sample once an epoch


def find_sources(words: Sequence[str]) -> list[Source]:
    """Without weights, all text is one source, in the order given."""
    if not words:
        raise UserError(
            "No data was given. Pass --data with a file, a folder, a hub data set or a token store."
        )
    words = _words(words)
    if _is_blend(words):
        return _blend(words)
    # A shell's glob names a Megatron data set twice, by its .bin and by its .idx.
    found = (
        list({s.name: s for word in words for s in _find(word)}.values())
        if len(words) > 1
        else _find(words[0])
    )
    if len(words) > 1 and any(source.weight is not None for source in found):
        raise UserError(
            "A prepared blend cannot stand beside other data. Blend its numbered folders by weight."
        )
    texts = [source for source in found if source.kind == "text"]
    if len(texts) < 2:
        return found
    parts = {getattr(part, "location", part): part for source in texts for part in source.parts}
    joined = Source(f"{texts[0].name} and {len(texts) - 1} more", "text", tuple(parts.values()))
    return [joined, *(source for source in found if source.kind != "text")]


def token_limits(sources: Sequence[Source], max_tokens: int | None) -> list[int | None]:
    """Each source's part of --max-tokens: by weight, or else in equal parts."""
    weights = [source.weight or 1.0 for source in sources]
    return [None if max_tokens is None else max(1, round(max_tokens * w / sum(weights))) for w in weights]


def _words(words: Sequence[str]) -> Sequence[str]:
    """A blend may come as one string, as Megatron's scripts have it."""
    if len(words) != 1 or _weight(words[0].strip().partition(" ")[0]) is None or os.path.exists(words[0]):
        return words
    try:
        return shlex.split(words[0])
    except ValueError:
        return words[0].split()


def _weight(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None


def _is_blend(words: Sequence[str]) -> bool:
    """Whether the first word is a weight, and not a folder with a name such as 2024."""
    if len(words) < 2 or _weight(words[0]) is None:
        return False
    alternate = all((_weight(word) is None) == index % 2 for index, word in enumerate(words))
    return not os.path.exists(words[0]) or (alternate and len(words) > 2 and len(words) % 2 == 0)


def _blend(words: Sequence[str]) -> list[Source]:
    weights = [_weight(word) for word in words[0::2]]
    if len(words) % 2 or not all(w is not None and 0 <= w < math.inf for w in weights) or not any(weights):
        raise UserError(
            f"--data {' '.join(words)[:200]} starts with a number, but is no blend. Put a weight above 0 "
            "before each source, as in 0.7 web 0.3 'papers/*.txt', with a glob in quotes."
        )
    sources = []
    for weight, word in zip(weights, words[1::2], strict=True):
        found = _find(word) if weight else []
        if len(found) > 1:
            raise UserError(
                f"{word} holds {len(found)} data sets. In a blend, give each a weight of its own."
            )
        sources += [replace(source, weight=weight) for source in found]
    return sources


def find_tokens(word: str) -> list[Source]:
    """The token stores or the Megatron data set that a path names; nothing if it names something else."""
    location = Location(word)
    if location.is_folder():
        if (location / manifest.STORE).exists():
            return [Source(word, "store")]
        if (location / manifest.BLEND).exists():
            members = manifest.read_blend(location)
            return [replace(source, weight=weight) for weight, name in members for source in _member(name)]
        if (location / manifest.UNFINISHED).exists():
            raise UserError(f"{word} is an unfinished token store. Run the same `maskllm prepare` again.")
    elif location.name in (manifest.STORE, manifest.BLEND) and location.exists():
        return find_tokens(str(location).rpartition("/")[0])
    prefix = re.sub(r"\.(bin|idx)$", "", word.rstrip("/"))
    if prefix != word.rstrip("/") and location.exists() and not location.is_folder():
        return [Source(prefix, "megatron")]
    if not location.exists():
        endings = (".idx", ".bin", "_inputs_document.idx")
        if any(Location(word + ending).exists() for ending in endings):
            return [Source(word, "megatron")]
    return []


def _member(name: str) -> list[Source]:
    if not (Location(name) / manifest.BLEND).exists() and (found := find_tokens(name)):
        return found
    raise UserError(f"{name}, a part of a prepared blend, is missing. Run the same `maskllm prepare` again.")


def _find(word: str) -> list[Source]:
    if not word.strip():
        raise UserError("--data holds an empty name. Check for a variable that is not set.")
    if tokens := find_tokens(word):
        return tokens
    location = Location(word)
    if location.is_folder():
        return _choose(word, files_in(word), by_pattern=False)
    if location.exists():
        if location.is_local and not os.path.isfile(str(location)):
            raise UserError(f"{word} is a pipe or a device, which cannot be read twice. Save it as a file.")
        require_whole_copies([word])
        return [Source(word, "text", (File(word, location),))]
    if glob.has_magic(word):
        return _choose(word, files_matching(word), by_pattern=True)
    if _is_data_set(word):
        return [Source(word, "text", tuple(hub_shards(word)))]
    raise UserError(f"{word} does not exist. Check the path, or name a hub data set as OWNER/NAME.")


def _is_data_set(word: str) -> bool:
    name = word.partition(":")[0]
    if name != word and os.path.isdir(name):
        return True  # a local copy of a hub data set, with a config or split
    owner = name.partition("/")[0]
    return bool(_HUB_NAME.fullmatch(name)) and not format_of(name) and not os.path.exists(owner)


def _choose(word: str, names: list[str], by_pattern: bool) -> list[Source]:
    """The Megatron data sets among these files, or else their text."""
    stems = dict.fromkeys(name[:-4] for name in names if name.endswith((".idx", ".bin")))
    indexed = [stem for stem in stems if all(Location(stem + end).exists() for end in (".idx", ".bin"))]
    if not indexed:
        require_whole_copies(names)
        files = (File(name, Location(name)) for name in choose_text(word, names, by_pattern))
        return [Source(word, "text", tuple(files))]
    prefixes = [re.sub(r"_(inputs|targets)_document$", "", prefix) for prefix in indexed]
    pairs = [pair if prefixes.count(pair) > 1 else own for pair, own in zip(prefixes, indexed, strict=True)]
    return [Source(prefix, "megatron") for prefix in dict.fromkeys(pairs)]
