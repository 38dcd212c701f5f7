"""The `maskllm` command: parse, run one command, print its result. Nothing heavy is imported before that."""

import argparse
import contextlib
import importlib
import json
import logging
import os
import sys
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

from maskllm import __version__
from maskllm.config import Config
from maskllm.config.file import find_config, read_config, suggestion
from maskllm.config.schema import Option
from maskllm.config.tasks import by_task
from maskllm.errors import UserError
from maskllm.io.files import is_disk_full
from maskllm.io.progress import never_silent
from maskllm.io.storage import Location
from maskllm.io.terminal import printable
from ray_jobs.commands import COMMANDS, Result
from ray_jobs.shadows import inherited_shadow


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="maskllm", description="Make a language model 2:4 sparse, and serve it faster.")
    parser.add_argument("--version", action="version", version=f"maskllm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        child = commands.add_parser(
            name,
            help=command.summary,
            description=f"{command.summary}\n\nexample:\n  maskllm {name} {command.example}",
            usage=f"maskllm {name} [options]",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        for title, options in by_task(command.options.values()).items():
            group = child.add_argument_group(title)
            for spec in options:
                _add_option(group, spec)
        child.add_argument("--config", metavar="FILE", help="A YAML file or a shipped recipe. Flags beat it.")
        child.add_argument("--json", action="store_true", help="Print one JSON object.")
    return parser


def _add_option(parser: Any, spec: Option) -> None:
    settings: dict[str, Any] = {"help": spec.description.replace("%", "%%")}
    if spec.positional:
        parser.add_argument(spec.name, nargs="*" if spec.many else "?", **settings)
        return
    if spec.kind is bool:
        settings["action"] = argparse.BooleanOptionalAction
    else:
        settings["metavar"] = "|".join(spec.choices) or {int: "N", float: "X"}.get(spec.kind)
        if spec.many:
            settings |= {"nargs": "+", "action": "extend"}
    parser.add_argument(spec.flag, **settings)


def parse(arguments: Sequence[str] | None) -> tuple[str, Config, bool]:
    """The command's name, its config, and whether to print JSON."""
    namespace, unknown = _parser().parse_known_args(arguments)
    flags = vars(namespace)
    name, as_json = flags.pop("command"), flags.pop("json", False)
    options = COMMANDS[name].options
    if unknown:
        nearest = suggestion(unknown[0], (spec.flag for spec in options.values()))
        raise UserError(f"`maskllm {name}` does not take {unknown[0]}.{nearest} See `maskllm {name} --help`.")
    from_file = read_config(find_config(flags.pop("config"))) if "config" in flags else {}
    # One file may serve several commands, so each takes only its own keys from it.
    values: dict[str, Any] = {key: from_file.get(key, spec.default) for key, spec in options.items()}
    config = Config(**values | flags)
    for required in COMMANDS[name].required:
        if not getattr(config, required):
            example = f"maskllm {name} {COMMANDS[name].example}"
            raise UserError(f"`maskllm {name}` needs {options[required].flag}. For example: {example}")
    return name, config, as_json


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))  # a line may quote the user's data


def _thread_failed(failure: threading.ExceptHookArgs) -> None:
    if not is_disk_full(failure.exc_value):  # the command's next write names that in one line
        threading.__excepthook__(failure)


def log_to_stderr() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    for package in ("maskllm", "ray_jobs", "serve"):
        logger = logging.getLogger(package)
        logger.handlers = [logging.StreamHandler()]
        logger.handlers[0].setFormatter(_Printable())
        logger.setLevel(logging.INFO)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        name, config, as_json = parse(arguments)
        if file := inherited_shadow():
            raise UserError(f"{file} would be run in place of maskllm's own package. Rename it, or move it.")
        if config.out and "/runtime_resources/working_dir_files/" in str(Location(config.out)):
            raise UserError(
                f"--out {config.out} is inside the job's copy of its working folder, which Ray deletes. "
                "Give an absolute path on shared storage, or an s3:// or gs:// URL."
            )
        with contextlib.ExitStack() as streams:
            if name in ("run", "learn", "generate", "index", "select"):
                streams.enter_context(never_silent())
                streams.callback(setattr, threading, "excepthook", threading.excepthook)
                threading.excepthook = _thread_failed
            log_to_stderr()
            # Libraries print too, and stdout is for the result alone. Chat's result is its dialogue.
            streams.enter_context(contextlib.redirect_stdout(sys.stdout if name == "chat" else sys.stderr))
            result: Result = importlib.import_module(f"ray_jobs.commands.{name}").main(config)
    except (UserError, OSError) as error:
        # Ray wraps a task's error in a subclass, whose text is the remote traceback.
        print(printable(f"error: {getattr(error, 'cause', None) or error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    if output := json.dumps(result.data) if as_json else result.text:
        encoding = sys.stdout.encoding or "utf-8"  # an ASCII locale must not cost a finished run its result
        print(output.encode(encoding, "backslashreplace").decode(encoding))
    return result.exit_code
