"""What the stages of a run work on."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from maskllm import data
from maskllm.config import Config
from maskllm.generation.own_replies import samples_of
from maskllm.generation.parts import read_parts
from maskllm.io.storage import Location
from maskllm.model import loading
from maskllm.model.checks import fit_splits
from maskllm.pipeline.folder import RunFolder
from maskllm.pipeline.text import open_text


@dataclass
class Workbench:
    """Loads the model and the text once in each process, so stages that share a process share them."""

    config: Config  # from the tokenising stage on, it names the token stores and the device
    generated: tuple[str, ...] = ()  # the token stores of the text that the model wrote
    selected: str = ""  # the token store of the text that --like selected
    replies: str = ""  # the folder of the replies that --unloop learns on

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}  # and not what is loaded

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.config.out)

    @cached_property
    def model(self) -> PreTrainedModel:
        """In its stored dtype, which maps the weights: the processes of a node share one copy."""
        return loading.load_model(replace(self.config, dtype="auto"))

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return loading.load_tokenizer(self.config)

    @cached_property
    def text(self) -> data.Splits:
        return open_text(self.config, self.generated, self.selected, self.tokenizer)

    @cached_property
    def splits(self) -> data.Splits:
        """The text, as this model can take it."""
        text = self.text
        if self.replies:
            parts = read_parts(Location(self.replies))
            text = replace(text, train=samples_of(parts, text.train.seq_len, self.config.seed))
        return fit_splits(self.model, text)

    def computing_model(self) -> PreTrainedModel:
        """The model in --dtype."""
        return self.model if self.config.dtype == "auto" else loading.load_model(self.config)

    def unload(self) -> None:
        vars(self).pop("model", None)
