"""Print the reference of commands and options: python scripts/reference.py > docs/configuration.md"""

from collections import Counter, defaultdict

from maskllm.config.schema import Option
from maskllm.config.tasks import by_task
from ray_jobs.commands import COMMANDS

INTRODUCTION = """\
# Commands and options

`scripts/reference.py` generates this page from the source.

Give an option as a flag, or as a key in the YAML file that `--config` names. The flag wins. Keys have
underscores where flags have dashes. `--config` also takes the name of a
[shipped config](clusters.md#shipped-configs).

```yaml
model: HuggingFaceTB/SmolLM2-135M
data: [c4/part-0.json.gz, c4/part-1.json.gz]
steps: 2_000
```

The file has no nested keys, and at most 1 MB. Relative paths start from the working folder. Each command
reads only its own keys, so one file can serve several. A key that no command knows is an error. `version: 1`
names the file's format, and is optional.

Results go to stdout and logs to stderr. With `--json`, stdout holds one JSON object. The exit code is 2 for
bad input, and 1 when a check of `eval` or `doctor` fails. `python -m ray_jobs` is the same program as
`maskllm`.

A *window* is one sample of `--seq-len` tokens. A *token store* is a folder of tokenised text. The *prior* is
the mask that learning starts from, and *logits* are the learned scores that choose the kept weights. The
names in brackets are the commands that take an option.

## Commands
"""


def entry(option: Option, commands: str) -> str:
    usage = f"{option.flag} {'|'.join(option.choices)}".strip()
    return f"- `{usage}`{commands and f' ({commands})'}: " + option.description.replace("*", "\\*")


def listed(commands: list[str]) -> str:
    others = [name for name in COMMANDS if name not in commands]
    return f"all but {', '.join(others)}" if len(others) + 2 < len(commands) else ", ".join(commands)


print(INTRODUCTION)
users = defaultdict(list)
for name, command in COMMANDS.items():
    print(f"- `{name}`: {command.summary}")
    for option in command.options.values():
        users[option].append(name)

for title, options in by_task(users).items():
    print(f"\n## {title}\n")
    commands = [listed(users[option]) for option in options]
    ((usual, count),) = Counter(commands).most_common(1)
    if count > 2:
        print(f"{'Commands' if count == len(options) else 'Commands, unless marked'}: {usual}.\n")
        commands = ["" if names == usual else names for names in commands]
    print(*map(entry, options, commands), sep="\n")
