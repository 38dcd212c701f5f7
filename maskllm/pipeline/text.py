"""A run's text: how much the model must write, and how that is mixed with the user's own."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from maskllm.config import Config
from maskllm.config.data import DataOptions, ObjectiveOptions
from maskllm.data import Samples, Splits, open_samples, open_splits
from maskllm.data.samples.base import Blend, Joined, Row, Shuffled
from maskllm.data.samples.splits import size_to_split

_MARGIN = 1.05  # sampled text has fewer tokens once it is tokenised again
_FEWEST_WINDOWS = 48  # so that 5 % of them is a whole window, twice over


def tokens_to_generate(config: Config) -> int:
    """Enough that no window repeats. Without the user's text, the held-out splits come from it too."""
    assert config.seq_len
    windows = config.share * config.steps * config.batch_size * _MARGIN
    if not (config.data or config.validation_data):
        windows = size_to_split(windows * config.seq_len, config.shares()) / config.seq_len
    return math.ceil(windows if config.data else max(windows, _FEWEST_WINDOWS)) * config.seq_len


def open_text(config: Config, generated: Sequence[str], selected: str, tokenizer: Any) -> Splits:
    """`generated` are token stores, one more for each extension. Held-out text is the user's, if given."""
    seq_len = config.seq_len
    assert seq_len
    shared: dict[str, Any] = {
        "seed": config.seed,
        "document_ends": config.document_ends,
        **vars(config.section(ObjectiveOptions)),
    }

    def shuffled(store: str) -> Samples:
        return Shuffled(open_samples(DataOptions(data=(store,), **shared), tokenizer, seq_len), config.seed)

    held_out = {name: getattr(config, name) for name in ("split", "validation_data", "test_data")}
    own = config if config.data else DataOptions(data=(generated[0],), **held_out, **shared)
    splits = open_splits(own, tokenizer, seq_len)
    if selected:
        splits = replace(splits, train=shuffled(selected))
    if not (written := list(map(shuffled, generated))):
        return splits
    if not config.data:
        return replace(splits, train=_Continued([splits.train, *written[1:]]))
    if config.share == 1:
        return replace(splits, train=_Continued(written))
    return replace(splits, train=Blend([splits.train, _Continued(written)], [1 - config.share, config.share]))


def given_text(config: Config) -> Config:
    """For checking the user's text early. Held-out text stands in for a --data that is yet to be written."""
    return config if config.data else replace(config, data=config.validation_data, max_tokens=None)


def notes_on(config: Config, splits: Splits) -> list[str]:
    if not config.data and config.validation_data:
        return ["The test perplexities are on held-out real text, which you gave."]
    if not config.data:
        return [
            "The test perplexities are on held-out text that the dense model generated, not on real text. "
            "Score the model on your own text with `maskllm eval`."
        ]
    own = splits.train.parts[0] if 0 < config.share < 1 else splits.train  # type: ignore[attr-defined]
    notes = ["The test perplexities are on held-out real text, from --data."] * (config.share > 0)
    if config.like and not config.validation_data:
        notes.append(
            "The mask was picked and scored on held-out text of the whole corpus, not of your domain. Give "
            "other text of your domain as --validation-data."
        )
    needed = (1 - config.share) * config.steps * config.batch_size
    if needed > 1.05 * len(own):
        share = math.ceil(100 * (1 - len(own) / (config.steps * config.batch_size))) / 100
        more = "Raise --neighbours" if config.like else "Give more --data"
        notes.append(
            f"The run reads its text {needed / len(own):.1f} times over, and fresh text gives a better mask. "
            f"{more}, or let the model write the rest with --generated-share {share:g}."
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
