"""The config as a YAML file."""

import difflib
import json
import logging
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

import yaml

from maskllm.config import Config
from maskllm.config.schema import Options, options_of
from maskllm.errors import UserError
from maskllm.io.files import check_version

log = logging.getLogger(__name__)

VERSION = 1
RECIPES = Path(__file__).parent / "recipes"
_MAX_BYTES = 1 << 20


def suggestion(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def find_config(name: str) -> Path:
    """A file of the user's, or else a shipped recipe: `demo` or `recipes/demo.yaml`."""
    shipped = RECIPES / f"{name.removeprefix('recipes/').removesuffix('.yaml')}.yaml"
    return shipped if not Path(name).is_file() and shipped.is_file() else Path(name)


def read_config(path: Path) -> dict[str, object]:
    """The options that a file sets, checked."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the config {path}: {error.strerror}. Check --config.") from error
    if len(content) > _MAX_BYTES:
        raise UserError(f"{path} is over 1 MB, too large for a config. Check --config.")
    return parse_config(content, str(path))


def parse_config(content: bytes, source: str) -> dict[str, object]:
    known = options_of(Config)
    values: dict[str, object] = {}
    for key, node in _entries(content, source):
        where = f"{source}, line {key.start_mark.line + 1}"
        name = str(key.value).strip().lower().removeprefix("--").replace("-", "_")
        if name == "version":
            check_version(source, _text(node, where), VERSION)
        elif name == "unloop":  # every run once stored it, as a rule as false
            if _text(node, where) != "false":
                log.warning("%s: unloop is ignored. New runs on chats unlearn loops by default.", where)
        elif name not in known:
            raise UserError(f"{where}: unknown key {name[:60]!r}.{suggestion(name, known)}")
        elif name in values:
            raise UserError(f"{where}: {name} is set twice. Keep one.")
        else:
            items = node.value if isinstance(node, yaml.SequenceNode) else None
            given = _text(node, where) if items is None else [_text(item, where) for item in items]
            try:
                values[name] = known[name].convert(given)
            except UserError as error:
                raise UserError(f"{where}: {error}") from None
    return values


def _entries(content: bytes, source: str) -> list[tuple[yaml.Node, yaml.Node]]:
    # Nodes, not values: YAML's own typing reads 2:4 as 124 and 1e-4 as text. The schema knows the types.
    try:
        text = content.decode(json.detect_encoding(content))
        # Editors and web pages leave these where a space was meant. YAML refuses one, and keeps the other.
        root = yaml.compose(re.sub("[\t\u00a0]", " ", text), yaml.BaseLoader)
    except (UnicodeDecodeError, yaml.reader.ReaderError) as error:
        raise UserError(
            f"{source} is not UTF-8 or UTF-16 text ({error.reason}). Save it as UTF-8."
        ) from error
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{source} is not valid YAML: {' '.join(str(error).split())[:300]}") from error
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode) or not all(
        isinstance(k, yaml.ScalarNode) for k, _ in root.value
    ):
        raise UserError(f"{source} must hold lines of the form `key: value`, such as `steps: 500`.")
    return list(root.value)


def _text(node: yaml.Node, where: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise UserError(f"{where}: keys are not nested. Write each as `key: value`, with no indent.")
    return str(node.value)


def config_text(config: Options, sections: Iterable[type[Options]]) -> str:
    """A file that sets every option of `sections`, so that it means the same if a default changes."""
    names = dict.fromkeys(name for section in sections for name in options_of(section))
    values = {"version": VERSION} | {name: getattr(config, name) for name in names}
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, default_flow_style=False)


def command_line(command: str, options: Options) -> str:
    """The same as flags, without those that have their default."""
    words = ["maskllm", command]
    for name, option in options_of(type(options)).items():
        if (value := getattr(options, name)) == option.default:
            continue
        if isinstance(value, bool):
            words.append(option.flag if value else option.flag.replace("--", "--no-", 1))
        else:
            words += [option.flag, *map(str, value if option.many else [value])]
    return shlex.join(words)
