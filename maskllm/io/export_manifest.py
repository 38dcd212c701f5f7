"""`maskllm.json`: it marks a folder as our export, says how it was made and lets it be verified."""

import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path

from maskllm.errors import UserError
from maskllm.io.files import check_version, read_json, write_json
from maskllm.io.progress import progress_bar

MANIFEST = "maskllm.json"
VERSION = 1
WEIGHT_SUFFIXES = (".safetensors", ".npz")
_TYPES = {"format": str, "pattern": str | None, "method": str, "model": str, "weights_changed": bool}


@dataclass(frozen=True)
class ExportManifest:
    format: str
    pattern: str | None
    method: str
    model: str
    weights_changed: bool
    # Every file that we wrote, with a SHA-256 for those that hold weights. The others are the user's to edit.
    files: dict[str, str | None]

    def save(self, folder: Path) -> None:
        write_json(folder / MANIFEST, {"version": VERSION, **asdict(self)})

    @classmethod
    def find(cls, folder: Path) -> "ExportManifest | None":
        """None if the folder is not one of our exports."""
        path = folder / MANIFEST
        if not path.is_file():
            return None
        stored = read_json(path)
        check_version(str(path), stored.get("version"), VERSION)
        types = _TYPES | {"files": dict}
        if not all(key in stored and isinstance(stored[key], kind) for key, kind in types.items()):
            raise UserError(f"{path} is damaged: fields are missing. Copy the folder again, or export again.")
        return cls(**{key: stored[key] for key in types})

    def verify(self, folder: Path) -> None:
        """Refuse weight files that are not those that were exported."""
        found = list_files(folder)
        for name, digest in self.files.items():
            if digest is not None and found.get(name) != digest:
                problem = "has changed since the export" if name in found else "is missing"
                raise UserError(
                    f"{folder / name} {problem}, so the export is damaged. Copy it again, or export again. "
                    f"If you changed it on purpose, delete {MANIFEST}."
                )


def verify_packed(folder: Path) -> None:
    """Check a packed export before it is loaded. Only we write those, so any change to one is damage."""
    manifest = ExportManifest.find(folder)
    if manifest is not None and manifest.format.startswith("packed"):
        manifest.verify(folder)


def list_files(folder: Path) -> dict[str, str | None]:
    paths = progress_bar(sorted(folder.iterdir()), desc="Checksums", unit="file")
    return {path.name: _sha256(path) if path.suffix in WEIGHT_SUFFIXES else None for path in paths}


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
