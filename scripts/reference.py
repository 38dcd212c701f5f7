"""Print the reference of commands and options: python scripts/reference.py > docs/configuration.md"""

from collections import defaultdict

from ray_jobs.commands import COMMANDS

print("""\
# Commands and options

`scripts/reference.py` writes this page from the config's own classes.

Every option is a flag and, with underscores for dashes, a key of the YAML file that `--config` names. A
flag beats the file. `--config` also takes the name of a recipe that ships with maskllm, such as `demo`.

```yaml
model: HuggingFaceTB/SmolLM2-135M
data: [c4/part-0.json.gz, c4/part-1.json.gz]
pattern: 2:4
steps: 2_000
learning_rate: 5e-4
```

The file is flat, in UTF-8 or UTF-16, and at most 1 MB. Relative paths start from the working folder. One
file can serve several commands, since each takes only its own keys; a key that no command knows is refused.
`version: 1` is the file's format, and may be left out.

Results go to stdout and logs to stderr. With `--json`, stdout holds one JSON object. The exit code is 2 for
bad input, and 1 where `eval --threshold` or `doctor` finds a fault. `python -m ray_jobs` is the same
program as `maskllm`.

| Command | Does |
|---|---|""")
for name, command in COMMANDS.items():
    print(f"| `{name}` | {command.summary} |")

users = defaultdict(list)
for name, command in COMMANDS.items():
    for option in command.options.values():
        users[option].append(name)
print("\n| Option | Commands | Meaning |\n|---|---|---|")
for option, names in sorted(users.items(), key=lambda item: item[0].name):
    choices = f" One of {', '.join(f'`{choice}`' for choice in option.choices)}." if option.choices else ""
    meaning = option.description.replace("|", "\\|").replace("*", "\\*")
    print(f"| `{option.flag}` | {', '.join(names)} | {meaning}{choices} |")
