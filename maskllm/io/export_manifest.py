"""`maskllm.json`: it marks a folder as our export, says how it was made and lets it be verified."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

import jinja2
import xxhash

from maskllm.errors import UserError
from maskllm.io import record
from maskllm.io.progress import progress_bar
from maskllm.io.storage import Location, Stamp

MANIFEST = "maskllm.json"
VERSION = 2
WEIGHT_SUFFIXES = (".safetensors", ".npz")
# Beside the weights, what transformers and vLLM read of a model's folder.
SETTINGS_FILES = (
    *("config.json", "generation_config.json", "tokenizer_config.json", "model.safetensors.index.json"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    "audio_tokenizer_config.json",
)
LOADED_FILES = (
    *SETTINGS_FILES,
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt"),
    *("merges.txt", "tokenizer.model", "tokenizer.model.v*", "spiece.model", "sentencepiece.bpe.model"),
    *("tekken.json", "tiktoken.model", "*.tiktoken", "normalizer.json", "spk_dict.pt"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
_FIX = "Copy it again, or export again."


@dataclass(frozen=True)
class ExportManifest:
    format: str
    pattern: str | None
    method: str
    model: str
    weights_changed: bool
    # Every file that we wrote, with a SHA-256 for those that hold weights. The others are the user's to edit.
    files: dict[str, str | None] = field(default_factory=dict)
    # Version 1 has neither. Readers check XXH3, since SHA-256 takes longer than loading the weights.
    sizes: dict[str, int] = field(default_factory=dict)
    xxh3: dict[str, str] = field(default_factory=dict)

    def save(self, folder: Path) -> None:
        """Record what `folder` holds now."""
        found = Location(folder).all_files()
        listed = replace(
            self,
            files=dict.fromkeys(found) | checksums({k: found[k] for k in filter(_is_weights, found)}, True),
            sizes={name: file.size() for name, file in found.items()},
            xxh3=checksums(found),
        )
        record.write(Location(folder) / MANIFEST, VERSION, asdict(listed))

    @classmethod
    def find(cls, folder: Path | Location) -> "ExportManifest | None":
        """None if the folder is not one of our exports."""
        if not (file := Location(folder) / MANIFEST).exists():
            return None
        with record.reading(file, VERSION, _FIX) as (fields, version):
            found = cls(**fields)
            if not found.files.keys() or (version > 1 and found.files.keys() != found.sizes.keys()):
                raise ValueError("its list of files is not whole")
            if any(".." in name.split("/") for name in found.files):
                raise ValueError("it lists a file outside its folder")
            return found

    def changed(self, folder: Location, names: list[str]) -> list[str]:
        """Those of `names` that are not as they were exported."""
        recorded = self.xxh3 or self.files
        found = checksums({name: folder / name for name in names if recorded.get(name)}, not self.xxh3)
        written = (folder / MANIFEST).stamp().modified  # all that version 1 knows of its other files
        return [
            name
            for name in names
            if (
                found[name] != recorded[name] if name in found else (folder / name).stamp().modified > written
            )
        ]

    def verify(self, folder: Location, read_weights: bool = True) -> None:
        """Refuse a copy that would load as another model. Its settings and templates may be edited."""
        needed = [name for name in self.files if _is_weights(name) or is_loaded(name)]
        for name in needed:
            if not (file := folder / name).exists():
                raise _damaged(file, "is missing")
            if _is_weights(name):
                if file.size() != self.sizes.get(name, file.size()):
                    raise _damaged(file, "has changed since the export")
            elif self.sizes.get(name, 1) and _is_cut_off(file, self.sizes.get(name)):
                raise _damaged(file, "is cut short or malformed")
        if (single := folder / "model.safetensors").exists() and single.name not in self.files:
            raise _damaged(single, "was not exported, and would be loaded")
        for name in self.changed(folder, list(filter(_is_weights, needed))) if read_weights else ():
            raise _damaged(folder / name, "has changed since the export")


def verify_export(folder: str | Path | Location, read_weights: bool = True) -> None:
    """Refuse a damaged export. Any other folder passes. A process reads each weight file only once."""
    if manifest := ExportManifest.find(place := Location(folder)):
        manifest.verify(place, read_weights)


def verify_exported_file(file: Path) -> None:
    """For a file that is read by itself, such as the mask.npz of an export."""
    if (manifest := ExportManifest.find(file.parent)) and file.name in manifest.files:
        manifest.verify(Location(file.parent))


def is_loaded(name: str) -> bool:
    return any(fnmatchcase(name, kind) and name.count("/") == kind.count("/") for kind in LOADED_FILES)


def _is_weights(name: str) -> bool:
    return name.endswith(WEIGHT_SUFFIXES)


def _is_cut_off(file: Location, size: int | None) -> bool:
    """A copy that broke off has zeros where it reserved room, or ends in mid-air. No edited text does."""
    content, is_text = file.read_bytes(), file.name.endswith((".json", ".jinja", ".txt"))
    is_short = len(content) < (size or 0)
    if not content or (b"\0" in content if is_text else is_short):
        return True
    try:  # for some settings transformers would take its defaults, in silence
        if file.name in SETTINGS_FILES or (is_short and file.name.endswith(".json")):
            json.loads(content)
        elif is_short and file.name.endswith(".jinja"):
            jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(content.decode())
    except jinja2.TemplateSyntaxError as error:  # which a tag of transformers' own raises too
        return "end of template" in str(error)
    except ValueError:
        return True
    return False


def _damaged(file: Location, problem: str) -> UserError:
    return UserError(
        f"{file} {problem}, so the export is damaged. {_FIX} If you changed the folder on purpose, by saving "
        f"a fine-tune over it, say, delete its {MANIFEST}."
    )


def checksums(files: dict[str, Location], sha256: bool = False) -> dict[str, str]:
    with ThreadPoolExecutor(8) as threads:
        found = threads.map(lambda file: _checksum(file, file.stamp(), sha256), files.values())
        shown = progress_bar(found, total=len(files), desc="Checksums", unit="file")
        return dict(zip(files, shown, strict=True))


@cache
def _checksum(file: Location, stamp: Stamp, sha256: bool) -> str:
    return file.checksum(hashlib.sha256 if sha256 else xxhash.xxh3_128)
