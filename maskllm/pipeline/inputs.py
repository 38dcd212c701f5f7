"""What the stages of a run read: its spec, its model and its text."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from maskllm import data
from maskllm.config import Config
from maskllm.config.common import ModelOptions
from maskllm.config.settled import Settled
from maskllm.inference.turns import end_settings, stop_tokens
from maskllm.learning.identity import Identity
from maskllm.learning.recipes import Recipe
from maskllm.model import loading
from maskllm.model.checks import fit_splits
from maskllm.pipeline.folder import RunFolder
from maskllm.pipeline.text import Stores


class Loaded:
    """Loads the model and its tokenizer once in each process, so stages that share a process share them."""

    def __init__(self, options: ModelOptions) -> None:
        self.options = options.section(ModelOptions)

    def __reduce__(self) -> tuple[Any, ...]:
        return Loaded, (self.options,)

    @cached_property
    def model(self) -> PreTrainedModel:
        """In its stored dtype, which maps the weights: the processes of a node share one copy."""
        return loading.load_model(replace(self.options, dtype="auto"))

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return loading.load_tokenizer(self.options)

    def computing_model(self) -> PreTrainedModel:
        """The model in --dtype."""
        return self.model if self.options.dtype == "auto" else loading.load_model(self.options)

    def unload(self) -> None:
        vars(self).pop("model", None)


@dataclass(frozen=True)
class Run:
    name: str  # of the command. `learn` makes no SparseGPT pass for comparison's sake alone; `run` does
    given: Config  # as the user wrote it, for the report and config.yaml
    config: Settled
    recipe: Recipe
    identity: Identity
    loaded: Loaded
    folders: tuple[str, ...]  # which the report leaves out, on whichever node it is written

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.config.out)


@dataclass(frozen=True)
class RunInputs:
    """A run whose text is ready."""

    run: Run
    stores: Stores

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}  # and not the open text

    @cached_property
    def splits(self) -> data.Splits:
        """The text, as this model can take it."""
        config, loaded = self.run.config, self.run.loaded
        splits = fit_splits(loaded.model, self.stores.open(config, loaded.tokenizer))
        return replace(splits, stops=stop_tokens(loaded.tokenizer, end_settings(config)))
