"""Print the reference of commands and options: python scripts/reference.py > docs/configuration.md"""

from collections import defaultdict

from maskllm.config.tasks import by_task
from ray_jobs.commands import COMMANDS

print("""\
# Commands and options

This page lists every command and option. `scripts/reference.py` generates it from the source.

You can give an option as a flag, or as a key in a YAML file that you name with `--config`. Keys have
underscores where flags have dashes. If both set an option, the flag wins. `--config` also takes the name of
a file that ships with maskllm, such as `demo` or `llama-3-8b`.

```yaml
model: HuggingFaceTB/SmolLM2-135M
data: [c4/part-0.json.gz, c4/part-1.json.gz]
pattern: 2:4
steps: 2_000
learning_rate: 5e-4
```

The file has no nested keys, is in UTF-8 or UTF-16, and is at most 1 MB. Relative paths start from the working
folder. One file can serve several commands, because each reads only its own keys. A key that no command knows
is an error. `version: 1` names the file's format, and you may leave it out.

Results go to stdout and logs to stderr. With `--json`, stdout holds one JSON object. The exit code is 2 for
bad input, and 1 when `eval --threshold` or `doctor` finds a fault. `python -m ray_jobs` is the same
program as `maskllm`.

A few terms that the options use:

| Term | Meaning |
|---|---|
| Window | One training or test sample: `--seq-len` tokens in a row |
| Mask | Which weights are kept and which are zero |
| One-shot method | A way to choose a mask in a single pass, with no training: magnitude, Wanda or SparseGPT |
| Prior | The mask that learning starts from, usually a one-shot mask |
| Logits | The learned scores that decide which two of each four weights are kept |
| Token store | A folder of tokenised text, written by `maskllm prepare` |

## Commands

| Command | Does |
|---|---|""")
for name, command in COMMANDS.items():
    print(f"| `{name}` | {command.summary} |")

users = defaultdict(list)
for name, command in COMMANDS.items():
    for option in command.options.values():
        users[option].append(name)
for title, options in by_task(users).items():
    print(f"\n## {title}\n\n| Option | Meaning | Commands |\n|---|---|---|")
    for option in options:
        choices = ", ".join(f"`{choice}`" for choice in option.choices)
        meaning = option.description.replace("|", "\\|").replace("*", "\\*")
        meaning += f" One of {choices}." if choices else ""
        print(f"| `{option.flag}` | {meaning} | {', '.join(users[option])} |")
