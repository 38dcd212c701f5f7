"""Learning must beat its prior on a published model, on a test split that did not pick the mask."""

import copy

import pytest

from maskllm.config import Config
from maskllm.data import open_splits
from maskllm.evaluation.in_memory import perplexity
from maskllm.learning import learn, make_prior
from maskllm.masks.load import apply_with_weights
from support.models import download

# Only the last blocks are pruned, which spares most of the work. The loss falls by 0.04 to 0.05.
RUN = {"prune_only": ("layers.2[7-9]",), "seq_len": 64, "device": "cpu"}
RUN |= {"calibration_samples": 16, "eval_windows": 8}


@pytest.fixture(scope="module")
def start(shared):
    model, tokenizer = download("HuggingFaceTB/SmolLM2-135M")
    options = Config(data=str(shared / "data/c4-validation.jsonl.gz"), **RUN)
    splits = open_splits(options, tokenizer, options.seq_len)
    return model, splits, make_prior(model, splits, options)


@pytest.mark.parametrize(("update_weights", "steps"), [(False, 4), (True, 5)])
def test_learning_beats_sparsegpt(start, update_weights, steps):
    model, splits, made = start
    options = Config(update_weights=update_weights, steps=steps, **RUN)
    prior = made.for_run(model, options)
    assert bool(prior.weights) == update_weights

    def loss(sparse):
        apply_with_weights(scored := copy.deepcopy(model), sparse.mask, sparse.weights)
        return perplexity(scored, splits.test, 16).loss

    learned = learn(model, splits, prior, options)
    assert ("model.embed_tokens.weight" in learned.weights) == update_weights
    assert loss(learned) < loss(prior) - 0.02
