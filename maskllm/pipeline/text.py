"""A run's text: how much the model must write, and how that is mixed with the user's own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from maskllm.config import Config
from maskllm.config.data import DataOptions, ObjectiveOptions
from maskllm.config.generate import GenerationOptions
from maskllm.config.settled import Settled
from maskllm.data import Samples, Splits, open_samples, open_splits
from maskllm.data.prepare import Prepared
from maskllm.data.samples.base import Blend, Joined, Row, Shuffled
from maskllm.data.samples.splits import open_sources, size_to_split

_MARGIN = 1.05  # sampled text has fewer tokens once it is tokenised again
_FEWEST_WINDOWS = 48  # so that 5 % of them is a whole window, twice over


def tokens_to_generate(config: Config, seq_len: int) -> int:
    """Enough that no window repeats. Without the user's text, the held-out splits come from it too."""
    most = config.block_windows if config.by_blocks else math.inf
    windows = config.share * min(config.steps * config.batch_size, most) * _MARGIN
    if not (config.data or config.validation_data):
        windows = size_to_split(windows * seq_len, config.shares()) / seq_len
    return math.ceil(windows if config.data else max(windows, _FEWEST_WINDOWS)) * seq_len


@dataclass(frozen=True)
class Stores:
    """Where a run's text lies as tokens."""

    own: Prepared | None = None
    generated: Sequence[str] = ()  # one more for each extension
    selected: str = ""  # by --like

    def open(self, config: Settled, tokenizer: Any) -> Splits:
        """Held-out text is the user's, if given."""
        own = (self.own.apply(config) if self.own else config).section(DataOptions)
        shared = {"seed": config.seed, "document_ends": config.document_ends}
        shared |= vars(config.section(ObjectiveOptions))

        def shuffled(store: str) -> Samples:
            options = DataOptions(data=(store,), **shared)  # type: ignore[arg-type]
            return Shuffled(open_samples(options, tokenizer, config.seq_len), config.seed)

        if not config.data:
            own = replace(own, data=(self.generated[0],), max_tokens=None)
        splits, written = open_splits(own, tokenizer, config.seq_len), list(map(shuffled, self.generated))
        train = shuffled(self.selected) if self.selected else splits.train
        if not config.data:
            train = _Continued([train, *written[1:]])
        elif config.share == 1:
            train = _Continued(written)
        elif written:
            train = Blend([train, _Continued(written)], [1 - config.share, config.share])
        mixed_in = [self.selected] * bool(self.selected) + list(self.generated[not config.data :])
        more = (open_sources(DataOptions(data=(store,)), tokenizer) for store in mixed_in)
        return replace(splits, train=train).also_learning([stretch for store in more for stretch in store])


def answering_options(config: Settled) -> GenerationOptions:
    return config.section(GenerationOptions, prompts=config.data)


def given_text(config: Config) -> Config:
    """For checking the user's text early. Held-out text stands in for a --data that is yet to be written."""
    return config if config.data else replace(config, data=config.validation_data, max_tokens=None)


def notes_on(config: Settled, splits: Splits) -> list[str]:
    if not config.data and config.validation_data:
        return ["The test perplexities are on held-out real text, which you gave."]
    if not config.data:
        return [
            "The test perplexities are on held-out text that the dense model generated, not on real text. "
            "Score the model on your own text with `maskllm eval`."
        ]
    own = splits.train.parts[0] if 0 < config.share < 1 else splits.train  # type: ignore[attr-defined]
    notes = ["The test perplexities are on held-out real text, from --data."] * (config.share > 0)
    if config.answers_prompts:
        notes.append("--data holds prompts alone, so the run learned from the dense model's answers to them.")
    if config.like and not config.validation_data:
        notes.append(
            "The mask was picked and scored on held-out text of the whole corpus, not of your domain. Give "
            "other text of your domain as --validation-data."
        )
    needed = (1 - config.share) * config.steps * config.batch_size
    if needed > 1.05 * len(own):
        share = math.ceil(100 * (1 - len(own) / (config.steps * config.batch_size))) / 100
        more = "Raise --neighbours" if config.like else "Give more --data"
        if config.recipe != "task":  # a model that is tuned to answer cannot write new requests
            more += f", or let the model write the rest with --generated-share {share:g}"
        notes.append(
            f"The run reads its text {needed / len(own):.1f} times over, and fresh text gives a better mask. "
            f"{more}."
        )
    return notes


class _Continued(Joined):
    """One source after the other. Adding one changes no batch that was served, so the fingerprint stays."""

    endless = True

    def __init__(self, parts: Sequence[Samples]) -> None:
        super().__init__(parts)
        self.fingerprint = parts[0].fingerprint

    def row(self, position: int) -> Row:
        return super().row(position % len(self))
