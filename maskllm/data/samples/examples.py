"""A split's chats and pairs one by one: prompts to judge replies on, and those that were learned."""

import io
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from maskllm.data.samples.conversations import Block, Hashes, blocks, conversations, is_among
from maskllm.data.tokens.corpus import Stretch
from maskllm.errors import UserError
from maskllm.io.storage import Location

_MOST_LOST = 0.05  # of the examples


class Example(NamedTuple):
    prompt: list[int]  # all that stands before the last answer
    answer: list[int]  # with the token that ends it
    source: str
    conversation: int  # examples that share it are not independent


class Overflow(NamedTuple):
    """How many chats and pairs are longer than the window."""

    window: int
    examples: int
    cut: int
    lost: int  # of those that are cut, the whole last answer
    longest: int

    @property
    def note(self) -> str:
        """For the report; empty if all fit."""
        return (
            f"{self.cut:,} of {self.examples:,} examples are longer than the window of {self.window:,} "
            f"tokens, and {self.lost:,} of them lose their last answer."
        ) * (self.cut > 0)

    def require_few_lost(self) -> None:
        if self.lost > _MOST_LOST * self.examples:
            raise UserError(
                f"{self.note} The longest has {self.longest:,}. Give a larger --seq-len if the model allows "
                "it, or shorten or remove them."
            )


def overflow_of(stretches: Iterable[Stretch], window: int) -> Overflow:
    examples = cut = lost = longest = 0
    for stretch in (own for own in stretches if own.corpus.examples):
        starts, ends = stretch.bounds()
        examples, longest = examples + len(ends), max(longest, int((ends - starts).max(initial=0)))
        for n in np.flatnonzero(ends - starts > window):
            example = Block(stretch.corpus.tokens[starts[n] : ends[n]], (ends[n] - starts[n])[None])
            cut, lost = cut + 1, lost + int(window <= example.last[0] < example.ends[0])
    return Overflow(window, examples, cut, lost, longest)


class LearnedPrompts:
    """Tells whether a prompt's tokens stood before an answer in a training split. It holds only hashes."""

    def __init__(self, hashes: Hashes) -> None:
        self.hashes = np.unique(hashes)

    @classmethod
    def of(cls, stretches: Iterable[Stretch]) -> "LearnedPrompts":
        found = (b.hashes[b.answers - 1] for own in stretches if own.corpus.examples for b in blocks(own))
        return cls(np.concatenate([np.empty(0, np.uint64), *found]))

    def __contains__(self, prompt: Sequence[int]) -> bool:
        whole = Block(np.array(prompt, np.int64), np.array([len(prompt)]))
        return bool(is_among(whole.hashes[-1:], self.hashes).any())

    def save(self, file: Location) -> None:
        with file.writing_file() as path, path.open("wb") as stream:
            np.savez(stream, version_1=self.hashes)  # a zip file, whose checksum shows damage

    @classmethod
    def load(cls, file: Location) -> "LearnedPrompts":
        try:
            return cls(np.load(io.BytesIO(file.read_bytes()))["version_1"])
        except Exception as error:  # zipfile and numpy have many
            raise UserError(
                f"{file} is damaged, or from a newer release ({error}). Restore it, or upgrade maskllm."
            ) from error


def examples_of(stretches: Iterable[Stretch], learned: LearnedPrompts) -> list[Example]:
    """One for each prompt that was not learned, in a fixed order whose start is a fair sample."""
    found: dict[int, Example] = {}
    for stretch in (own for own in stretches if own.corpus.examples):
        source, numbers = stretch.corpus.origin or stretch.corpus.name, iter(conversations(stretch).tolist())
        for block in blocks(stretch):
            keys = block.hashes[block.last - 1]
            usable = (block.last < block.ends) & ~is_among(keys, learned.hashes)
            for n, conversation in zip(range(len(keys)), numbers, strict=False):
                if usable[n]:
                    prompt, rest = slice(block.starts[n], block.last[n]), slice(block.last[n], block.ends[n])
                    answer = block.ids[rest][block.scored[rest]].tolist()
                    example = Example(block.ids[prompt].tolist(), answer, source, conversation)
                    found.setdefault(int(keys[n]), example)
    return [found[key] for key in sorted(found)]
