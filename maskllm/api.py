"""The public Python API: the commands' work, in this process and with no Ray."""

import os
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from maskllm import learning, masks
from maskllm.arguments import Data, PathLike, configured, naming_arguments
from maskllm.config.common import ModelOptions
from maskllm.config.data import DataOptions
from maskllm.config.decision import DecisionOptions
from maskllm.config.evaluate import EvalOptions
from maskllm.config.learn import LearnOptions
from maskllm.config.prune import PruneOptions
from maskllm.config.run import RunOptions
from maskllm.config.schema import options_of
from maskllm.data import open_splits
from maskllm.errors import UserError
from maskllm.evaluation.in_memory import score_task
from maskllm.evaluation.score import Score
from maskllm.exports.convert import export_loaded
from maskllm.finetuning.zeros import keep_sparse as keep_sparse
from maskllm.finetuning.zeros import plain_model
from maskllm.io import lease
from maskllm.io.storage import Location
from maskllm.learning.auto import experts_alone
from maskllm.masks import Mask
from maskllm.masks.load import apply_with_weights
from maskllm.model import loading
from maskllm.model.checks import fit_splits
from maskllm.pipeline import sequence
from maskllm.pipeline.executor import InProcess
from maskllm.pipeline.pruning import prune_model
from maskllm.report.run import RunReport

# Options that mean nothing where the model is given, not named, and there is one process.
_IN_MEMORY = ("model", "trust_remote_code", "workers", "tensor_parallel", "mask")
# The options of `eval` that a `Score` has no place for.
_FOR_A_TABLE = (
    *("compare", "reference", "threshold", "baselines", "harness", "harness_limit", "update_card"),
    *("prompts", "private_out", "engine", *options_of(DecisionOptions)),
)

load_mask = naming_arguments()(masks.load_mask)


def run(
    *,
    config: PathLike | None = None,
    data: Data = (),
    texts: Iterable[str] | None = None,
    **options: Any,
) -> RunReport:
    """`maskllm run`, with its flags as keywords. It leaves the same folder, and the same call resumes."""
    with configured((RunOptions,), data, texts, options, without=("method",), file=config) as given:
        for name in ("model", "out"):
            if not getattr(given, name):
                raise UserError(f"maskllm.run needs --{name}.")
        # vLLM would keep most of the caller's GPU.
        given = replace(given, engine="transformers") if given.engine == "auto" else given
        return sequence.run("run", given, InProcess())


def prune(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None = None,
    data: Data = (),
    *,
    texts: Iterable[str] | None = None,
    **options: Any,
) -> Mask:
    """Prune `model` in place, in one shot, and return the mask. Magnitude pruning needs no text."""
    with configured((PruneOptions, DataOptions, ModelOptions), data, texts, options, _IN_MEMORY) as config:
        return prune_model(plain_model(model), tokenizer, config).mask


def learn(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    data: Data = (),
    *,
    texts: Iterable[str] | None = None,
    prior: Mask | PathLike = "sparsegpt",
    checkpoints: PathLike | None = None,
    **options: Any,
) -> Mask:
    """Learn a mask, apply it to `model` in place, and return it. With `checkpoints`, it can resume."""
    with configured((LearnOptions, DataOptions), data, texts, options, (*_IN_MEMORY, "method")) as config:
        model, folder = plain_model(model), Location(checkpoints) if checkpoints else None
        begun = learning.stored_identity(folder) if folder else {}
        config = learning.as_begun(config, begun)
        seq_len = loading.window_length(model.config, config.seq_len)
        learning.check_run(model.config, config, seq_len)
        splits = fit_splits(model, open_splits(config, tokenizer, seq_len))
        if not begun and all(x.corpus.examples for x in splits.stretches["train"]):
            config = learning.for_a_task(config)
        given = prior if isinstance(prior, Mask) else None
        config = replace(config, prior="" if isinstance(prior, Mask) else os.fspath(prior))
        config = config if begun else experts_alone(model, config)
        start = learning.make_prior(model, splits, config, given).for_run(model, config)
        config = replace(config, loss=learning.usable_loss(model, start.mask, config))
        with lease.writing(folder) if folder else nullcontext():
            learned = learning.learn(
                model, splits, start, config, checkpoints=folder, observe=learning.ProgressDisplay()
            )
    assert learned is not None
    apply_with_weights(model, learned.mask, learned.weights)
    return learned.mask


def evaluate(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    data: Data = (),
    *,
    texts: Iterable[str] | None = None,
    reference: PreTrainedModel | None = None,
    **options: Any,
) -> Score:
    """Score `model` on its own device and in its own dtype. A `reference` adds `kl` and `agreement`."""
    without = (*_IN_MEMORY, *_FOR_A_TABLE, "device", "dtype")
    with configured((EvalOptions,), data, texts, options, without) as config:
        for each in filter(None, (model, reference)):
            loading.verify_loaded(each)
        return score_task(model, tokenizer, config, reference)


def export(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    mask: Mask,
    out: PathLike,
    *,
    format: str = "hf",
    dense_layers: str | None = None,
) -> None:
    """Write the folder `out`. "hf" masks `model` in place, "packed" packs it, "npz" writes the mask."""
    with naming_arguments():
        export_loaded(model, tokenizer, mask, Location(out), format, dense_layers)
