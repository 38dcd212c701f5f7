"""`maskllm chat`: send each line of stdin to a server, and print its continuation."""

import re
import sys

from maskllm.config import Config
from ray_jobs.commands import Result
from serve.client import Client, Refused

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not steer the terminal


def main(config: Config) -> Result:
    client, interactive = Client(config.url), sys.stdin.isatty()
    texts, refused = [], 0
    if interactive:
        print(
            f"Each line is a prompt, and gets up to {config.new_tokens} tokens. Ctrl-D ends.", file=sys.stderr
        )
    while True:
        if interactive:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            break
        if not (prompt := line.rstrip("\r\n").removeprefix("\ufeff")).strip():
            continue
        try:
            text = client.complete(prompt, config.new_tokens)
        except Refused as error:
            refused += 1
            print(f"error: {_CONTROL.sub('', str(error))}", file=sys.stderr)
            continue
        texts.append(text)
        if interactive:
            print(_CONTROL.sub("", text), file=sys.stderr)
    # At a terminal the replies were shown as they came. From a pipe, they are the result.
    result = "" if interactive else _CONTROL.sub("", "\n".join(texts))
    return Result({"text": texts}, result, exit_code=int(bool(refused) and not interactive))
