"""Whether a sparse chat model still ends its replies: the dense model beside finished runs.

maskllm run --model HuggingFaceTB/SmolLM2-360M-Instruct --out own
maskllm run --model HuggingFaceTB/SmolLM2-360M-Instruct --data c4-train.jsonl.gz --out c4
python benchmarks/chat.py --model HuggingFaceTB/SmolLM2-360M-Instruct --wikitext wiki.test.raw own c4

The model did not write the 200 prompts. They are five kinds of task, made from WikiText-2's articles and
from the docstrings of Python's standard library. Replies are greedy, as in `maskllm eval`.
"""

import argparse
import ast
import json
import random
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

EACH = 40


def prompts(wikitext):
    text, chance = Path(wikitext).read_text("utf-8"), random.Random(0)
    text = re.sub(r" @(.)@ | (?=[,.;:)])|(?<=\() ", lambda found: found[1] or "", text)
    titles = re.findall(r"^ = ([^=]+) = $", text, re.MULTILINE)
    passages = [line.strip() for line in text.splitlines() if 400 < len(line) < 900]
    tasks = [
        docstring.split("\n\n")[0]
        for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        for node in ast.parse(file.read_bytes()).body
        if isinstance(node, ast.FunctionDef) and (docstring := ast.get_docstring(node))
    ]
    kinds = {
        "Tell me about {}.": titles,
        "Write a short email to a friend who wants to learn about {}.": titles,
        "Summarise this passage.\n\n{}": passages,
        "Ask three questions that this passage answers.\n\n{}": passages,
        "Write a Python function for this task: {}": [task for task in tasks if 40 < len(task) < 200],
    }
    return [form.format(each) for form, subjects in kinds.items() for each in chance.sample(subjects, EACH)]


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("runs", nargs="+", help="folders of `maskllm run`")
parser.add_argument("--model", required=True)
parser.add_argument("--wikitext", required=True, help="WikiText-2's raw test file")
args, flags = parser.parse_known_args()  # the rest goes to `maskllm eval`

with tempfile.TemporaryDirectory() as folder:
    file = Path(folder, "prompts.jsonl")
    file.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts(args.wikitext)))
    first, *others = (f"{run}/model" for run in args.runs)
    flags += ["--model", first, "--reference", args.model, "--prompts", str(file)]
    flags += ["--compare", *others] if others else []
    sys.exit(subprocess.run([sys.executable, "-m", "ray_jobs", "eval", *flags]).returncode)
