"""What the quality benchmarks share: runs of the loop that the Ray workers run, set by `KEY=VALUE` words."""

import argparse
import copy
import logging
import time
from dataclasses import replace

import torch
from shapes import DEVICE

from maskllm import models
from maskllm.config import Config
from maskllm.data import open_splits
from maskllm.learning import apply_with_weights, learn, make_prior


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


class Runs:
    """One model and one text. A one-shot prior is made once, and serves every run that names it."""

    def __init__(self, args, **data):
        self.config = Config(model=args.model, **data, **changes(args.set))
        self.tokenizer, self.dense = models.load_tokenizer(self.config), models.load_model(self.config)
        self.seq_len = models.window_length(self.dense.config, self.config.seq_len)
        self.splits = self.splits_for(self.config)
        self._priors = {}

    def splits_for(self, options):
        return open_splits(options, self.tokenizer, models.window_length(self.dense.config, options.seq_len))

    def prior(self, method):
        """The prior, and the seconds that it took."""
        if method not in self._priors:
            start = time.perf_counter()
            prior = make_prior(self.dense, self.splits, replace(self.config, prior=method))
            self._priors[method] = prior, time.perf_counter() - start
        return self._priors[method]

    def learn(self, prior=None, **settings):
        options = replace(self.config, **settings)
        prior = (prior or self.prior(options.prior)[0]).for_run(self.dense, options)
        with torch._dynamo.config.patch(recompile_limit=64):  # each run wraps the blocks anew
            return learn(self.dense, self.splits_for(options), prior, options)

    def model(self, sparse=None):
        """A copy on the device, under the mask and weights of a prior or a result."""
        model = copy.deepcopy(self.dense).to(DEVICE)
        if sparse:
            apply_with_weights(model, sparse.mask, sparse.weights)
        return model
