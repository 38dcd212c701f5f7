"""Batches, and the orders in which windows of tokens are served."""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskllm.data.samples.examples import Example, LearnedPrompts, Overflow, examples_of, overflow_of
from maskllm.data.samples.order import interleave, shuffled_index
from maskllm.data.tokens.corpus import IGNORED, Ids, Stretch
from maskllm.io.digest import digest

if TYPE_CHECKING:
    import torch

_BLEND_PERIOD = 1 << 16  # a blend's pattern repeats after about this many samples
_VALIDATED = 64  # windows, by default


@dataclass(frozen=True)
class Batch:
    """Windows of tokens, each tensor [B, L]. `labels` line up with `input_ids`: the model shifts them."""

    input_ids: torch.Tensor
    labels: torch.Tensor
    position_ids: torch.Tensor | None = None  # if they restart at each segment, or with `last_visible`
    last_visible: torch.Tensor | None = None  # for each token, only if prompts attend both ways
    loop_tokens: torch.Tensor | None = None  # only in a sparse model's own replies: the labels that loop

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
        return Batch(**{name: change(value) for name, value in vars(self).items() if value is not None})

    def to(self, device: torch.device | str) -> Batch:
        return self.map(lambda value: value.to(device))

    def inputs(self) -> dict[str, Any]:
        """The keyword arguments of a forward pass, without the labels.

        transformers finds segments in `position_ids` only if there is no cache and no attention mask.
        """
        import torch

        inputs: dict[str, Any] = {"input_ids": self.input_ids, "use_cache": False}
        if self.position_ids is None:
            return inputs
        inputs["position_ids"] = self.position_ids
        if self.last_visible is not None:
            places = torch.arange(self.last_visible.shape[1], device=self.last_visible.device)
            seen = (places >= (places - self.position_ids)[..., None]) & (
                places <= self.last_visible[..., None]
            )
            inputs["attention_mask"] = seen[:, None]  # [B, 1, L, L]
        return inputs


class Row(NamedTuple):
    input_ids: Ids
    labels: Ids
    position_ids: Ids

    def all_segments(self) -> list[tuple[Ids, Ids]]:
        """Views of each segment's tokens and labels, with the one that only fills the row."""
        starts = np.flatnonzero(self.position_ids == 0)[1:]
        return list(zip(np.split(self.input_ids, starts), np.split(self.labels, starts), strict=True))

    def segments(self) -> list[tuple[Ids, Ids]]:
        """The tokens and labels of each segment that predicts something."""
        return [(ids, labels) for ids, labels in self.all_segments() if (labels[1:] != IGNORED).any()]


class Traits(NamedTuple):
    """What rows are like. Samples that wrap others pass this on whole."""

    joiner: str  # what stands between documents, and the rule for BOS, in words for a report
    bos: str
    packed: bool = False  # whether a row holds several segments
    prompted: bool = False  # whether the unscored tokens before a target attend to each other both ways


class Samples(ABC):
    """Windows of `seq_len` tokens. `len()` counts those of one epoch."""

    seq_len: int
    fingerprint: str  # changes if any batch would
    traits: Traits
    endless = False
    name = ""  # of the data, as the user gave it

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def row(self, position: int) -> Row: ...

    def source(self, position: int) -> str:
        """The name of the data that a window comes from."""
        return self.name

    def map_sources(self, change: Callable[[Samples], Samples]) -> Samples:
        """The same shuffle or blend, of changed sources."""
        return change(self)

    def batch(self, start: int, count: int) -> Batch:
        """The windows from position `start`. Samples that are not endless give fewer at their end."""
        import torch

        stop = start + count if self.endless else min(start + count, len(self))
        fields = np.empty((3, max(0, stop - start), self.seq_len), dtype=np.int64)
        for position in range(start, stop):
            fields[:, position - start] = self.row(position)
        input_ids, labels, position_ids = map(torch.from_numpy, fields)
        traits = self.traits
        return Batch(
            input_ids,
            labels,
            position_ids if traits.packed or traits.prompted else None,
            torch.from_numpy(_last_visible(fields[1], fields[2])) if traits.prompted else None,
        )


def _last_visible(labels: Ids, positions: Ids) -> Ids:
    """An unscored token sees up to the next scored one of its segment, so no target is ever seen early."""
    places, scored = np.arange(length := labels.shape[1]), labels != IGNORED

    def following(flags: NDArray[np.bool_]) -> Ids:
        own = np.minimum.accumulate(np.where(flags, places, length)[:, ::-1], axis=1)[:, ::-1]
        return np.pad(own[:, 1:], ((0, 0), (0, 1)), constant_values=length)

    target = following(scored)
    return np.where(~scored & (target < following(positions == 0)), target - 1, places)


@dataclass(frozen=True)
class Splits:
    """Disjoint samples: `train` is shuffled and endless, the others are in a fixed order."""

    train: Samples
    validation: Samples
    test: Samples
    stretches: Mapping[str, Sequence[Stretch]] = field(default_factory=dict)  # that each split is made of
    stops: Sequence[int] = ()  # the tokens that end a reply, where the caller knows them

    def learned(self) -> LearnedPrompts:
        """The prompts that shaped the model: those of training, and those that picked the best mask."""
        return self._prompts_of("train", "validation")

    def examples(self, split: Literal["validation", "test"]) -> list[Example]:
        """The chats and pairs of a held-out split, whole, less those whose prompt was learned."""
        learned = self.learned() if split == "test" else self._prompts_of("train")
        return examples_of(self.stretches.get(split, ()), learned)

    def overflow(self) -> Overflow:
        return overflow_of(chain.from_iterable(self.stretches.values()), self.train.seq_len)

    def also_learning(self, more: Sequence[Stretch]) -> Splits:
        """Count these too as training text, where `train` mixes them in."""
        return replace(self, stretches={**self.stretches, "train": [*self.stretches.get("train", ()), *more]})

    def _prompts_of(self, *splits: str) -> LearnedPrompts:
        return LearnedPrompts.of(own for split in splits for own in self.stretches.get(split, ()))


class Derived(Samples):
    """Samples that are made of others. Unless `_locate` says otherwise, of one part in its own order."""

    def __init__(self, parts: Sequence[Samples], *settings: object) -> None:
        self.parts = parts
        self.seq_len = parts[0].seq_len
        joiners, rules, packed, *_ = zip(*(part.traits for part in parts), strict=True)
        joiner, bos = ("; ".join(dict.fromkeys(words)) for words in (joiners, rules))
        self.traits = parts[0].traits._replace(joiner=joiner, bos=bos, packed=any(packed))
        self.fingerprint = digest([part.fingerprint for part in parts], *settings)

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def _locate(self, position: int) -> tuple[Samples, int]:
        """The part that holds a window, and the window's position there."""
        return self.parts[0], position

    def row(self, position: int) -> Row:
        part, place = self._locate(position)
        return part.row(place)

    def source(self, position: int) -> str:
        part, place = self._locate(position)
        return part.source(place)


class Shuffled(Derived):
    """Every sample once an epoch, in a new order each epoch, for ever."""

    endless = True

    def __init__(self, samples: Samples, seed: int) -> None:
        super().__init__([samples], "shuffled", seed)
        self._seed = seed

    def _locate(self, position: int) -> tuple[Samples, int]:
        return self.parts[0], shuffled_index(position, len(self), self._seed)

    def map_sources(self, change: Callable[[Samples], Samples]) -> Samples:
        return Shuffled(self.parts[0].map_sources(change), self._seed)


class Joined(Derived):
    """One source after the other."""

    def __init__(self, parts: Sequence[Samples]) -> None:
        super().__init__(parts, "joined")
        self._starts = [0, *accumulate(map(len, parts))]

    def _locate(self, position: int) -> tuple[Samples, int]:
        part = bisect_right(self._starts, position) - 1
        return self.parts[part], position - self._starts[part]

    def map_sources(self, change: Callable[[Samples], Samples]) -> Samples:
        return type(self)([part.map_sources(change) for part in self.parts])


class Blend(Derived):
    """Sources in proportion to their weights. When a finite source runs out, the others go on without it.

    Unless `whole`, they end with it, as in runs that were begun under the first rules.
    """

    def __init__(self, parts: Sequence[Samples], weights: Sequence[float], whole: bool = True) -> None:
        shares = [weight / sum(weights) for weight in weights]
        self._weights, self._whole = weights, whole
        self.endless = all(part.endless for part in parts)
        period = (
            _BLEND_PERIOD if self.endless else min(len(p) / s for p, s in zip(parts, shares, strict=True))
        )
        self._counts = [max(1, round(share * period)) for share in shares]
        self._sources, self._turns = interleave(self._counts)
        rest = [(len(p) - n) * (whole and not self.endless) for p, n in zip(parts, self._counts, strict=True)]
        # What follows the first windows is never validated on, so it must not stop a stored run resuming.
        changed = any(rest) and sum(self._counts) < _VALIDATED
        super().__init__(parts, "blend", self._counts + rest * changed)
        sources, turns = interleave(rest, shares)
        self._sources = np.r_[self._sources, sources]
        self._turns = np.r_[self._turns, turns + np.asarray(self._counts)[sources]]

    def __len__(self) -> int:
        return super().__len__() if self.endless else len(self._sources)

    def _locate(self, position: int) -> tuple[Samples, int]:
        periods, place = divmod(position, len(self._sources))
        source = int(self._sources[place])
        return self.parts[source], periods * self._counts[source] + int(self._turns[place])

    def map_sources(self, change: Callable[[Samples], Samples]) -> Samples:
        return Blend([part.map_sources(change) for part in self.parts], self._weights, self._whole)
