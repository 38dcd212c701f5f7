"""Every command and flag that a page names must exist."""

import re
import shlex
import subprocess

import pytest

from maskllm.errors import UserError
from ray_jobs.cli import parse
from ray_jobs.commands import COMMANDS
from support.manual import inline_code, shell_lines
from support.ray import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("maskllm/report/*.html"))]
SCRIPT = r"\b(?:benchmarks|scripts)/\w+\.py"
# Flags of Megatron and of `vllm serve`, which the prose names without their program.
FOREIGN = {"--eod-mask-loss", "--reset-attention-mask", "--reset-position-ids", "--tool-call-parser"}


def flags_in(text):
    """Those inside quotes are a value, such as that of --vllm-args."""
    return set(re.findall(r"(?<![\w=-])--[a-z][\w-]*", re.sub(r"""(?<=[ =])(["']).*?\1""", "", text)))


def flags_of(*commands):
    options = [option for name in commands for option in COMMANDS[name].options.values()]
    flags = {option.flag for option in options if not option.positional}
    flags |= {option.flag.replace("--", "--no-") for option in options if option.kind is bool}
    return flags | {"--config", "--help", "--json"}


def flags_of_script(path):
    """Also those of the scripts that it imports."""
    source = path.read_text() if path.exists() else ""
    imported = [path.with_name(f"{name}.py") for name in re.findall(r"^from (\w+) ", source, re.MULTILINE)]
    return set(re.findall(r'"(--[\w-]+)"', source)).union(*map(flags_of_script, imported))


def fault_of_line(line):
    """A command in a shell block is complete, so it must parse."""
    if found := re.search(r"(?:^|/bin/|&& |\| |^(?:\w+=\S+ )+)maskllm (.*)|-m ray_jobs (.*)", line):
        try:
            parse(shlex.split(re.split(r" (?:[|>&]|2>)", found[1] or found[2])[0], comments=True))
        except UserError as error:
            return str(error)
    return fault_of_tool(line)


def fault_of_tool(code):
    if script := re.search(SCRIPT, code):
        own, _, passed_on = code[script.end() :].partition(" -- ")
        unknown = flags_in(own) - flags_of_script(ROOT / script[0]) - {"--help"}
        return unknown | (flags_in(passed_on) - flags_of("run")) if (ROOT / script[0]).exists() else "no file"
    if target := re.match(r"make ([\w./]+)", code):
        done = subprocess.run(["make", "--dry-run", target[1]], cwd=ROOT, capture_output=True, text=True)
        return done.returncode and done.stderr
    return None


def fault_of_span(code, known):
    """In prose a command may be incomplete, and a flag may stand alone."""
    named = re.match(r"maskllm ([a-z]+)", code)
    command = named[1] if named else code.partition(" ")[0]
    if command in COMMANDS:
        return flags_in(code) - flags_of(command)
    if code.startswith("--"):
        return flags_in(code) - known
    return "no such command" if named else fault_of_tool(code)


def faults(text):
    scripts = [flags_of_script(ROOT / name) for name in re.findall(SCRIPT, text)]
    known = flags_of(*COMMANDS).union(FOREIGN, *scripts)
    found = {line: fault_of_line(line) for line in shell_lines(text)}
    found |= {code: fault_of_span(code, known) for code in inline_code(text)}
    return {code: fault for code, fault in found.items() if fault}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_and_flags_of_a_page_exist(page):
    text = page.read_text()
    if page.name == "migrating.md":  # the first column of its tables has another program's flags
        text = re.sub(r"^\|[^|]*", "", text, flags=re.MULTILINE)
    assert faults(text) == {}


@pytest.mark.parametrize(
    "text",
    [
        "```sh\nmaskllm run --model m --data d --out o \\\n  --stepz 3\n```",
        "```sh\nray job submit -- python -m ray_jobs run --model m --data d\n```",
        "```sh\npython benchmarks/step.py --stepz 3\n```",
        "Then `maskllm inspect --steps\n3`.",
        "Then `inspect --steps 3`.",
        "Then <code>maskllm lern</code>.",
        "Add `--stepz`.",
        "Type `make al`.",
    ],
)
def test_a_mistake_in_a_page_is_found(text):
    assert len(faults(text)) == 1
