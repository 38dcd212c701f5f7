"""What an export takes from the source folder besides the weights: what loading needs, and the licence."""

import logging
import re
import shutil
from pathlib import Path
from typing import Any

import huggingface_hub
from transformers.dynamic_module_utils import get_relative_import_files

from maskllm.io.export_manifest import LOADED_FILES, MANIFEST, SETTINGS_FILES, is_loaded
from maskllm.io.files import read_json
from maskllm.io.storage import Location
from maskllm.io.terminal import some
from maskllm.model.stored_weights import WEIGHT_FILES, weight_files

log = logging.getLogger(__name__)

# LICENSE, licence.md, MODEL_LICENSE or LICENSE-APACHE.txt, but not license_plates.txt or LICENSE_KEY.
LICENCE = re.compile(
    r"([A-Z]+[-_])*(?i:licen[cs]e|notice|copying|use_policy)([-_.](?!KEY)[A-Z0-9]+)*(?i:\.(txt|md|rst|pdf))?"
)
_ON_HUB = ("*.py", "*LICEN[CS]E*", "[Ll]icen[cs]e*", "NOTICE*", "Notice*", "COPYING*", "USE_POLICY*")


def download_other_files(name: str, snapshot: Path) -> None:
    """Loading a hub model fetches only the files that one class needs."""
    try:
        wanted = [*LOADED_FILES, *_ON_HUB]
        huggingface_hub.snapshot_download(name, revision=snapshot.name, allow_patterns=wanted)
    except OSError as error:
        cause = str(error).partition("\n")[0]
        log.warning("The export gets only those files of %s that are downloaded already: %s", name, cause)


def copy_other_files(source: Path, tokenizer: Any, folder: Path) -> list[str]:
    """Returns a notice of what was left behind: a working folder may hold secrets, chats and dense copies."""
    names = {str(x.relative_to(source)) for x in (*source.iterdir(), *source.glob("*templates/*"))}
    vocabulary = tokenizer.vocab_files_names.values()
    taken = {x for x in names if is_loaded(x) or LICENCE.fullmatch(x) or x in vocabulary} | _own_code(source)
    for name in taken - set(WEIGHT_FILES):
        if (source / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, folder / name)
    used = {name.split("/")[0] for name in taken} | {file.name for file in weight_files(source)}
    used |= {MANIFEST, "README.md", ".gitattributes", *WEIGHT_FILES[1::2]}
    left = [
        child.name + "/" * child.is_folder()
        for child in Location(source).contents()
        if child.name not in used and not folder.resolve().is_relative_to((source / child.name).resolve())
    ]
    return [f"Left behind, since loading the model does not need them: {some(left, 20)}."] if left else []


def _own_code(source: Path) -> set[str]:
    """The modules that the settings name under `auto_map`, and those that they import. None is run."""
    found = set()
    for name in SETTINGS_FILES:
        classes = read_json(source / name).get("auto_map", "") if (source / name).is_file() else ""
        for module in re.findall(r"'([\w-]+)\.\w+'", str(classes)):
            if (file := source / f"{module}.py").is_file():
                found |= {file.name, *(Path(x).name for x in get_relative_import_files(file))}
    return found
