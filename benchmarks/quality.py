"""Quality against tokens and seconds: the dense model, the one-shot methods, and the recipes at each budget.

python benchmarks/quality.py --model DIR --train c4-train.jsonl.gz --validation c4-validation.jsonl.gz \\
    --wikitext wiki.test.raw --lambada lambada_test.jsonl.gz --plot quality.png

`--runs` replaces the recipes by others, as options of `maskllm learn`: --runs state=full "noise=0 seed=1".
A run with its own `steps` ignores --steps, and `steps=500,2000` is a run of 500 steps extended to 2,000.
A run with a `format` is compared with the same run without one, if that came before it.
`--generated` trains on text from `maskllm generate`, with --real-share of --train mixed in.
"Learning" leaves out the prior, which has a row of its own, and the compiler.
Ctrl-C gives the table and the plot of the runs so far.
"""

import sys
import tempfile
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from learning_runs import Runs, changes, new_parser, python_source
from shapes import HARDWARE

from maskllm import evaluate
from maskllm.config.evaluate import EvalOptions
from maskllm.config.prune import METHODS
from maskllm.evaluation.in_memory import perplexity, score_task
from maskllm.io.storage import Location
from maskllm.io.tables import table
from maskllm.learning.recipes import RECIPES
from maskllm.oneshot.statistics import WINDOWS

RUNS = {"default": "", "default, weights trained": "update_weights=true", "paper": "recipe=paper"}

parser = new_parser(__doc__)
parser.add_argument("--train", required=True)
parser.add_argument("--generated", metavar="DIR", help="text that the dense model wrote")
parser.add_argument("--real-share", type=float, default=1 / 8, help="of --train, beside --generated")
parser.add_argument("--generation-rate", type=float, help="the tokens a GPU second that --generated took")
parser.add_argument("--validation", required=True, help="its first windows choose the mask, and are reported")
parser.add_argument("--wikitext", help="WikiText-2's raw test file")
parser.add_argument("--lambada", help="LAMBADA's test file")
parser.add_argument("--steps", type=int, nargs="+", default=[125, 500, 2000], help="the budgets")
parser.add_argument("--runs", nargs="+", metavar="'KEY=VALUE ...'")
parser.add_argument("--one-shot", nargs="*", default=METHODS, choices=METHODS)
parser.add_argument("--plot", metavar="FILE", help="needs --wikitext")
args = parser.parse_args()
if args.plot and not args.wikitext:
    parser.error("--plot needs --wikitext")

real_share = args.real_share if args.generated else 1
sources = {args.generated: 1 - real_share, args.train: real_share}
blend = [word for source, share in sources.items() if share for word in (str(share), source)]
data = blend if len(blend) > 2 else blend[1:]
runs = Runs(args, data=data, validation_data=args.validation, test_data=args.validation)
with tempfile.TemporaryDirectory() as folder:
    python = runs.splits_for(replace(runs.config, **python_source(folder))).test
rows, unrounded = [], {}
generated = runs.splits.train.parts[0] if len(blend) > 2 else runs.splits.train
generated_tokens = len(generated) * runs.seq_len * (real_share < 1)


def score(name, sparse=None, tokens=None, seconds=None, settings=None):
    settings = dict(settings or {})
    format = settings.pop("format", runs.config.format) if settings else "hf"
    model, wiki, lambada, generation, loss_to_format = runs.model(sparse, format), None, None, None, None
    if args.wikitext:
        wiki = evaluate(
            model, runs.tokenizer, args.wikitext, task="wikitext2", seq_len=runs.seq_len
        ).perplexity
    if args.lambada:
        found = score_task(model, runs.tokenizer, EvalOptions(task="lambada", data=(args.lambada,)))
        lambada = f"{found.accuracy:.1%}"
    validation, code = (
        perplexity(model, samples, runs.config.eval_windows).perplexity
        for samples in (runs.splits.validation, python)
    )
    if settings and args.generation_rate:
        generation = min(tokens * (1 - real_share), generated_tokens) / args.generation_rate
    if format == "hf":
        unrounded[str(settings)] = wiki or validation
    elif str(settings) in unrounded:
        loss_to_format = f"{(wiki or validation) / unrounded[str(settings)] - 1:+.1%}"
    rows.append((name, tokens, seconds, wiki, validation, code, lambada, generation, loss_to_format))
    print(rows[-1], file=sys.stderr, flush=True)


def learn(settings):
    if not isinstance(settings["steps"], list):
        return runs.learn(**settings)
    with tempfile.TemporaryDirectory() as folder:
        for steps in settings["steps"]:
            learned = runs.learn(checkpoints=Location(folder), **settings | {"steps": steps})
    return learned


def plot(path):
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, LogLocator

    series = defaultdict(list)
    for name, tokens, seconds, wiki, *_ in rows:
        if tokens and wiki < 10 * rows[0][3]:  # a ruined model would flatten all others
            series[name].append((tokens, seconds, wiki))
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    for column, axes in enumerate(figure.subplots(1, 2, sharey=True)):
        axes.axhline(rows[0][3], color="grey", linestyle="--", label="dense")
        for name, points in series.items():
            axes.plot([p[column] for p in points], [p[2] for p in points], marker="o", label=name)
        axes.set(xscale="log", yscale="log", xlabel=("Tokens", "Seconds")[column])
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_minor_formatter("")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("{x:g}")
        axes.grid(alpha=0.3, which="both")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    figure.suptitle(f"WikiText-2 perplexity of {Path(args.model).name} at 2:4 ({HARDWARE})")
    figure.savefig(path, dpi=130)


score("dense")
for method in args.one_shot:
    prior, seconds = runs.prior(method)
    windows = min(runs.config.calibration_samples, len(runs.splits.train)) * (method != "magnitude")
    score(method, prior.for_run(runs.dense, runs.config), windows * runs.seq_len, seconds)
    if prior.weights:
        score(f"{method} with its update", prior, windows * runs.seq_len, seconds)
with suppress(KeyboardInterrupt):
    for steps in args.steps:
        for name, words in ({words: words for words in args.runs} if args.runs else RUNS).items():
            if "steps" in changes(words) and steps != args.steps[0]:
                continue
            learned = learn(settings := {"steps": steps} | changes(words))
            measured = WINDOWS * runs.seq_len if RECIPES[learned.recipe].saliency else 0
            score(name, learned, learned.tokens + measured, learned.seconds, settings)

text = f"{1 - real_share:.1%} of them from {generated_tokens:,} generated tokens"
print(f"{args.model}, windows of {runs.seq_len}, {text}, {HARDWARE}")
header = ["Run", "Tokens", "Learning, s", "WikiText-2", "Validation", "Python", "LAMBADA"]
print(table([*header, "Generating, s", "Over 16 bits"], rows))
if args.plot:
    plot(args.plot)
