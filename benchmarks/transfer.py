"""Adapting a general mask to a domain, beside that mask itself and a fresh run of the same length.

python benchmarks/transfer.py --model DIR --general c4-train.jsonl.gz [--domain TEXT]

The domain is by default the source of Python's standard library, split by file. All are scored on its test
split, which is never used to pick a mask. Exits with 1 unless the transfer beats both.
"""

import sys
import tempfile

from learning_runs import Runs, new_parser, python_source
from shapes import HARDWARE

from maskllm.evaluation.in_memory import perplexity
from maskllm.io.tables import table
from maskllm.learning import Prior

parser = new_parser(__doc__)
parser.add_argument("--general", required=True)
parser.add_argument("--domain")
parser.add_argument("--general-steps", type=int, default=2000)
parser.add_argument("--steps", type=int, default=100, help="of the transfer, and of the fresh run")
args = parser.parse_args()


with tempfile.TemporaryDirectory() as folder:
    domain = Runs(args, **{"data": args.domain} if args.domain else python_source(folder))
    general = Runs(args, data=args.general).learn(steps=args.general_steps)
    results = {
        "Dense": None,
        f"The general mask, {args.general_steps} steps": general,
        f"A fresh run, {args.steps} steps": domain.learn(steps=args.steps),
        f"The transfer, {args.steps} steps": domain.learn(
            Prior(general.mask, general.weights), steps=args.steps
        ),
    }
    scores = {
        name: perplexity(domain.model(result), domain.splits.test, domain.config.eval_windows).perplexity
        for name, result in results.items()
    }
print(f"{args.model}, windows of {domain.seq_len}, {HARDWARE}")
print(table(["Mask", "Perplexity on the domain"], list(scores.items())))
_, *peers, transfer = scores.values()
sys.exit(transfer >= min(peers))
