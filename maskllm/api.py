"""The public Python API: the commands' work on a model in memory, in this process and with no Ray.

Keyword options are the command's flags, with underscores.
"""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from maskllm import budget, learning, models
from maskllm.config import Config
from maskllm.config.common import ModelOptions
from maskllm.config.data import DataOptions
from maskllm.config.evaluate import EvalOptions
from maskllm.config.file import suggestion
from maskllm.config.learn import LearnOptions
from maskllm.config.prune import PruneOptions
from maskllm.config.schema import Options, options_of
from maskllm.data import open_splits, require_segments
from maskllm.errors import UserError
from maskllm.evaluation import Score, score_task
from maskllm.exports import export_model
from maskllm.masks import Mask, load_mask
from maskllm.storage import Location

__all__ = ["Mask", "Score", "evaluate", "export", "learn", "load_mask", "prune"]

PathLike: TypeAlias = str | os.PathLike[str]
Data: TypeAlias = PathLike | Sequence[PathLike]

# The model is given, not named, and there is one process.
_NOT_HERE = {
    "model",
    "trust_remote_code",
    "workers",
    "tensor_parallel",
    "mask",
    "compare",
    "reference",
    "threshold",
}
_GIVE_TEXT = "a tokenizer and data or texts"


def prune(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None = None,
    data: Data = (),
    *,
    texts: Iterable[str] | None = None,
    **options: Any,
) -> Mask:
    """Prune `model` in place, in one shot, and return the mask. Magnitude pruning needs no text."""
    with _config(data, texts, options, (PruneOptions, DataOptions, ModelOptions)) as config:
        models.require_dense(model.config)
        splits = None
        if windows := budget.windows_needed(model, config, bool(tokenizer and config.data), _GIVE_TEXT):
            assert tokenizer is not None
            seq_len = models.window_length(model.config, config.seq_len)
            splits = open_splits(config, tokenizer, seq_len, windows * seq_len)
            require_segments(model, splits.train)
        device, dtype = models.pick_device(config), getattr(torch, config.dtype, None)
        return budget.prune(model, splits, config, device, dtype).mask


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
    with _config(data, texts, options, (LearnOptions, DataOptions), without=("method",)) as config:
        folder = Location(checkpoints) if checkpoints else None
        config = learning.as_begun(config, folder) if folder else config
        seq_len = models.window_length(model.config, config.seq_len)
        learning.check_run(model.config, config, seq_len)
        splits = open_splits(config, tokenizer, seq_len)
        given = prior if isinstance(prior, Mask) else None
        config = replace(config, prior="" if isinstance(prior, Mask) else os.fspath(prior))
        start = learning.make_prior(model, splits, config, given).for_run(model, config)
        learned = learning.learn(
            model, splits, start, config, checkpoints=folder, observe=learning.ProgressDisplay()
        )
    assert learned is not None
    learning.apply_with_weights(model, learned.mask, learned.weights)
    return learned.mask


def evaluate(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    data: Data = (),
    *,
    texts: Iterable[str] | None = None,
    **options: Any,
) -> Score:
    """Score `model` on its own device and in its own dtype."""
    with _config(data, texts, options, (EvalOptions,), without=("device", "dtype")) as config:
        return score_task(model, tokenizer, config)


def export(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    mask: Mask,
    out: PathLike,
    *,
    format: str = "hf",
) -> None:
    """Write the folder `out`. "hf" masks `model` in place, "packed" packs it, "npz" writes the mask."""
    export_model(model, tokenizer, mask, Path(out), format)


@contextmanager
def _config(
    data: Data,
    texts: Iterable[str] | None,
    options: dict[str, Any],
    sections: Sequence[type[Options]],
    without: Sequence[str] = (),
) -> Iterator[Config]:
    known = {name for section in sections for name in options_of(section)} - _NOT_HERE - set(without)
    for name in options.keys() - known:
        raise UserError(f"There is no option {name} here.{suggestion(name, known)}")
    if texts is None:
        yield Config(data=data, **options)  # type: ignore[arg-type]
        return
    if data:
        raise UserError("Both data and texts are given. Give one of them.")
    # Through a file, so that text in memory is read by the same code as all other text.
    with tempfile.TemporaryDirectory(prefix="maskllm-") as folder:
        path = Path(folder, "texts.jsonl")
        with path.open("w", encoding="utf-8") as file:
            file.writelines(
                json.dumps({"text": text}) + "\n" for text in ([texts] if isinstance(texts, str) else texts)
            )
        yield Config(data=(str(path),), **options)
