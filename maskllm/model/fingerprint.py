"""Telling one model's files from another's."""

import hashlib
from pathlib import Path

from maskllm.model import loading

_MODEL_FILES = (".safetensors", ".bin", "config.json", "tokenizer.json", "tokenizer.model")
_SAMPLES, _SAMPLE_BYTES = 256, 1024


def files_fingerprint(name: str) -> str:
    """A hub model's name, or a hash of pieces of a folder's files, which is quick and survives a move."""
    folder = Path(loading.model_source(name))
    if not folder.is_dir():
        return name
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.iterdir() if path.name.endswith(_MODEL_FILES)):
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]
