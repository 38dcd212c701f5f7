"""Try every architecture in the installed transformers, and write the table in docs/models.md.

    python scripts/model_table.py [--results FILE] [MODEL_TYPE ...]

Each architecture runs in a fork with a time and a memory limit. With --results, earlier outcomes are kept in
that JSON file, and only the named architectures, or else those that failed, are tried again.
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
ROOT = Path(__file__).parents[1]
sys.path += [str(ROOT), str(ROOT / "tests")]

import transformers  # noqa: E402

from support.architecture_trial import cause_of, outcome  # noqa: E402
from support.architectures import ARCHITECTURES  # noqa: E402
from support.models import tiny_tokenizer  # noqa: E402

PAGE, MARK = ROOT / "docs/models.md", "<!-- scripts/model_table.py writes everything below this line. -->"
CPU_SECONDS, MEMORY = 60, 8 << 30


def attempt(name):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        try:
            return outcome(name, Path(folder), tiny_tokenizer())
        except BaseException:
            return "failed", traceback.format_exc()


def in_fork(name):
    def work():
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
        sender.send(attempt(name))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return "failed", "It passed the time or memory limit."
    finally:
        process.join()


def tables(results):
    groups = defaultdict(list)
    for name, (status, detail) in sorted(results.items()):
        groups[status, cause_of(detail) if status == "refused" else detail].append(f"`{name}`")
    works = sum(status == "works" for status, _ in results.values())
    lines = [f"Of the {len(results)} model types in transformers {transformers.__version__}, {works} work."]
    for wanted, heading in (("works", "Works, with these limits"), ("refused", "Refused because")):
        lines += ["", f"| {heading} | Model types |", "|---|---|"]
        for (status, detail), names in sorted(groups.items()):
            lines += [f"| {detail.capitalize() or 'None'} | {', '.join(names)} |"] * (status == wanted)
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--results", type=Path, help="a JSON file that keeps the outcomes between runs")
    args = parser.parse_args()
    results = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}

    def unsettled():
        return [name for name in ARCHITECTURES if results.get(name, ["failed"])[0] == "failed"]

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    attempt("mixtral")  # imports what every fork needs
    for name in args.names or unsettled():
        status, detail = results[name] = in_fork(name)
        print(f"{name}: {status}. {detail.strip().rpartition(chr(10))[2]}", flush=True)
        if args.results:
            args.results.write_text(json.dumps(results, indent=1))
    if unsettled():
        sys.exit(f"{len(unsettled())} architectures failed or were not tried, so {PAGE.name} is unchanged.")
    PAGE.write_text(f"{PAGE.read_text().partition(MARK)[0]}{MARK}\n\n{tables(results)}\n")


if __name__ == "__main__":
    main()
