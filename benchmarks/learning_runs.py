"""What the quality benchmarks share: runs of the loop that the Ray workers run, set by `KEY=VALUE` words."""

import argparse
import copy
import json
import logging
import random
import sysconfig
import time
from dataclasses import replace
from pathlib import Path

import torch
from shapes import DEVICE

from maskllm.config import Config
from maskllm.config.data import DataOptions
from maskllm.data import open_splits
from maskllm.learning import learn, make_prior
from maskllm.masks.load import apply_with_weights
from maskllm.model import loading
from maskllm.model.rounded_inputs import round_inputs
from maskllm.model.weight_format import weight_format


def new_parser(description):
    logging.basicConfig(format="%(message)s")
    logging.getLogger("maskllm").setLevel(logging.INFO)
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--set", default="", metavar="'KEY=VALUE ...'", help="options of every run")
    return parser


def changes(words):
    pairs = (word.split("=") for word in words.split())
    return {key: value.split(",") if "," in value else value for key, value in pairs}


def python_source(folder):
    """Python's standard library, split by file, as the data options of a run."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    random.Random(0).shuffle(files)
    splits = {"test_data": files[:16], "validation_data": files[16:32], "data": files[32:]}
    for name, paths in splits.items():
        lines = (json.dumps({"text": path.read_text("utf-8")}) + "\n" for path in paths)
        Path(folder, f"{name}.jsonl").write_text("".join(lines))
    return {name: f"{folder}/{name}.jsonl" for name in splits}


class Runs:
    """One model and one text. A one-shot prior is made once, and serves every run that names it."""

    def __init__(self, args, **data):
        self.config = Config(model=args.model, **data, **changes(args.set))
        self.tokenizer, self.dense = loading.load_tokenizer(self.config), loading.load_model(self.config)
        self.seq_len = loading.window_length(self.dense.config, self.config.seq_len)
        self._priors, self._splits = {}, {}
        self.splits = self.splits_for(self.config)

    def splits_for(self, options):
        if (text := options.section(DataOptions)) not in self._splits:
            seq_len = loading.window_length(self.dense.config, options.seq_len)
            self._splits[text] = open_splits(options, self.tokenizer, seq_len)
        return self._splits[text]

    def prior(self, method):
        """The prior, and the seconds that it took."""
        if method not in self._priors:
            start = time.perf_counter()
            prior = make_prior(self.dense, self.splits, replace(self.config, prior=method))
            self._priors[method] = prior, time.perf_counter() - start
        return self._priors[method]

    def learn(self, prior=None, checkpoints=None, **settings):
        options = replace(self.config, **settings)
        prior = (prior or self.prior(options.prior)[0]).for_run(self.dense, options)
        with torch._dynamo.config.patch(recompile_limit=64):  # each run wraps the blocks anew
            return learn(self.dense, self.splits_for(options), prior, options, checkpoints=checkpoints)

    def model(self, sparse=None, format="hf"):
        """A copy on the device, under the mask and weights of a prior or a result."""
        model = copy.deepcopy(self.dense).to(DEVICE)
        if sparse:
            apply_with_weights(model, sparse.mask, sparse.weights)
        if weight_format(format).rounds_activations:
            for layer in sparse.mask.layers(model):
                round_inputs(layer.module)
        return model
