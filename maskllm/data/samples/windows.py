"""Running text cut into windows."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from maskllm.data.samples.base import Row, Samples, Shuffled, Traits
from maskllm.data.tokens.corpus import IGNORED, Corpus
from maskllm.errors import UserError
from maskllm.io.digest import digest

if TYPE_CHECKING:
    import torch


class Windows(Samples):
    """The tokens of `span`, in windows that do not overlap. A tail shorter than a window is left out."""

    def __init__(self, corpus: Corpus, span: range, seq_len: int, document_ends: str = "ignore") -> None:
        if len(span) < seq_len:
            raise UserError(
                f"Too little text in {corpus.name}: found {len(span):,} tokens, and one window needs "
                f"{seq_len:,}. Give more text or a smaller --seq-len."
            )
        self._corpus, self._span, self._document_ends = corpus, span, document_ends
        self.seq_len, self.name = seq_len, corpus.origin or corpus.name
        self.traits = Traits(corpus.joiner, corpus.bos, packed=document_ends == "isolate")
        self.fingerprint = digest(corpus.fingerprint, span.start, span.stop, seq_len, document_ends)

    def __len__(self) -> int:
        return len(self._span) // self.seq_len

    def row(self, position: int) -> Row:
        corpus = self._corpus
        start = self._span.start + position * self.seq_len
        stop = start + self.seq_len
        ids = corpus.tokens[start:stop].astype(np.int64)
        labels, positions = ids.copy(), np.arange(self.seq_len)
        if corpus.bos_id is not None:
            labels[ids == corpus.bos_id] = IGNORED
        if self._document_ends != "ignore":
            inside = slice(corpus.documents_before(start), corpus.documents_before(stop - 1))
            firsts = corpus.ends[inside].astype(np.int64) - start
            labels[firsts] = IGNORED  # each would be predicted from the document before
            if self.traits.packed:
                positions -= np.r_[0, firsts][np.searchsorted(firsts, positions, side="right")]
        return Row(ids, labels, positions)


def token_samples(
    ids: Sequence[int] | NDArray[Any] | torch.Tensor, seq_len: int, seed: int | None = None
) -> Samples:
    """Windows over tokens in memory: in order, or if seeded shuffled and endless."""
    tokens = np.asarray(ids, dtype=np.int64).reshape(-1)
    fingerprint = digest(hashlib.sha256(tokens.tobytes()).hexdigest(), None)
    corpus = Corpus("the tokens given", fingerprint, tokens, np.array([len(tokens)]))
    windows = Windows(corpus, range(len(tokens)), seq_len)
    return windows if seed is None else Shuffled(windows, seed)
