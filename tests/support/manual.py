"""What the manual tells its reader to type."""

import re


def shell_lines(markdown):
    """The lines of the shell blocks, with continued lines joined."""
    blocks = re.findall(r"^ *```(?:sh|bash)\n(.*?)^ *```", markdown, re.DOTALL | re.MULTILINE)
    lines = (line.strip() for block in blocks for line in block.replace("\\\n", " ").splitlines())
    return list(filter(None, lines))


def inline_code(text):
    """The spans of code in the prose of a Markdown or HTML page."""
    prose = re.sub(r"^ *```.*?^ *```", "", text, flags=re.DOTALL | re.MULTILINE)
    spans = re.findall(r"`([^`]+)`|<code>(.*?)</code>", prose, re.DOTALL)
    return [" ".join("".join(span).split()) for span in spans]
