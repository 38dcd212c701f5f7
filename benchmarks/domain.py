"""Which text gives the best mask for a domain: selected, random, the sample alone, or its continuations.

python benchmarks/domain.py --model HuggingFaceTB/SmolLM2-135M --web c4-train.jsonl.gz

The corpus is web text and 5 % Python, and the sample is 20,000 tokens of other Python. The random text is as
long as the selected. The continuations are tried at that length, and at the length that `run --prompts` would
generate. Each text also calibrates its own prior. All masks are scored on held-out Python files.
"""

import random
import sys
import tempfile
from dataclasses import replace

from code_corpus import code_corpus, write_texts
from learning_runs import Runs, changes, new_parser
from shapes import HARDWARE

from maskllm.config import Config
from maskllm.data import read_documents
from maskllm.evaluation.in_memory import perplexity
from maskllm.generation.parts import Generation
from maskllm.io.storage import Location
from maskllm.io.tables import table
from maskllm.model.loading import load_config, load_tokenizer, window_length
from maskllm.pipeline.executor import InProcess
from maskllm.pipeline.indexing import index_corpus
from maskllm.pipeline.selecting import select_text

TEXTS = {
    "selected": "Selected",
    "random": "Random",
    "sample": "The sample alone",
    "continued": "The model's continuations of the sample",
    "fresh": "As many continuations as the steps need",
}

parser = new_parser(__doc__)
parser.add_argument("--web", required=True)
parser.add_argument("--tokens", type=int, default=2_000_000, help="of the corpus")
parser.add_argument("--steps", type=int, default=125)
parser.add_argument("--texts", nargs="+", choices=TEXTS, default=list(TEXTS))
parser.add_argument("--longest", type=int, default=512, help="new tokens of a continuation")
args = parser.parse_args()

with tempfile.TemporaryDirectory() as folder:
    config = Config(model=args.model, engine="transformers", out=f"{folder}/index", **changes(args.set))
    files, _ = code_corpus(args.web, load_tokenizer(config), args.tokens, folder)
    corpus, sample = files.pop("data"), files.pop("like")
    index_corpus(replace(config, data=corpus), InProcess())
    tokens = select_text(Config(index=config.out, like=sample, out=f"{folder}/near"), InProcess()).tokens
    fresh = args.steps * config.batch_size * window_length(load_config(config), config.seq_len)

    def texts(path):
        return [document.text for document in read_documents(replace(config, data=path))]

    def shuffled():
        documents = texts(corpus)
        random.Random(0).shuffle(documents)
        return write_texts(f"{folder}/random.jsonl", documents)

    def continuations():
        pieces = [text[start : start + 600] for text in texts(sample) for start in range(0, len(text), 600)]
        options = replace(
            config, prompts=write_texts(f"{folder}/prompts.jsonl", pieces), seq_len=args.longest
        )
        Generation(options, Location(f"{folder}/written"), max(tokens, fresh)).run()
        return f"{folder}/written"

    sources = {"selected": lambda: f"{folder}/near/text.jsonl", "random": shuffled, "sample": lambda: sample}
    scores = {}
    for text in args.texts:
        limit = None if text == "fresh" else tokens
        runs = Runs(args, data=sources.get(text, continuations)(), max_tokens=limit, **files)
        for row, result in (*[("Dense", None)] * (not scores), (TEXTS[text], runs.learn(steps=args.steps))):
            scores[row] = perplexity(
                runs.model(result), runs.splits.test, runs.config.eval_windows
            ).perplexity
            print(row, scores[row], file=sys.stderr, flush=True)
print(f"{args.model}, {args.steps} steps on {tokens:,} tokens, windows of {runs.seq_len}, {HARDWARE}")
base = scores.get("Random")
rows = [(name, score, f"{score / base - 1:+.1%}" if base else "") for name, score in scores.items()]
print(table(["Text", "Perplexity on held-out Python", "Against random"], rows))
