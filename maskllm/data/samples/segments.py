"""Samples as one model needs them: with only tokens that it knows, and if need be one example in a row."""

from collections.abc import Callable

import numpy as np

from maskllm.data.samples.base import Derived, Row, Samples
from maskllm.data.tokens.corpus import IGNORED
from maskllm.errors import UserError
from maskllm.io.digest import digest

ROWS_CHECKED_AT_ONCE = 256


def require_token_below(token: int, vocabulary: int) -> None:
    if token >= vocabulary:
        raise UserError(
            f"The data has token {token}, and the model only {vocabulary} tokens. Use the model's own "
            "tokenizer. If you added tokens to it, resize the model's embeddings too."
        )


class KnownTokens(Derived):
    """The same samples. The first rows are checked at once, and every other one when it is read."""

    def __init__(self, samples: Samples, vocabulary: int) -> None:
        super().__init__([samples])
        self._vocabulary, self.fingerprint, self.endless = vocabulary, samples.fingerprint, samples.endless
        for position in range(min(len(samples), ROWS_CHECKED_AT_ONCE)):
            self.row(position)

    def row(self, position: int) -> Row:
        row = super().row(position)
        require_token_below(int(row.input_ids.max()), self._vocabulary)
        return row

    def map_sources(self, change: Callable[[Samples], Samples]) -> Samples:
        return KnownTokens(self.parts[0].map_sources(change), self._vocabulary)


class OneExamplePerRow(Derived):
    """Each segment of the packed rows at the start of a row of its own.

    The rest of the row repeats the example, unscored. Padding there would skew calibration.
    """

    def __init__(self, samples: Samples) -> None:
        super().__init__([samples])
        self.traits = samples.traits._replace(joiner="one example a row", packed=False)
        self.fingerprint = digest(samples.fingerprint, "one example a row")
        counts = [len(samples.row(position).segments()) for position in range(len(samples))]
        self._firsts = np.r_[0, np.cumsum(counts)]

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def row(self, position: int) -> Row:
        samples, index = self._locate(position)
        ids, labels = samples.row(index).segments()[position - self._firsts[index]]
        labels = np.pad(labels, (0, self.seq_len - len(ids)), constant_values=IGNORED)
        return Row(np.resize(ids, self.seq_len), labels, np.arange(self.seq_len))

    def _locate(self, position: int) -> tuple[Samples, int]:
        return self.parts[0], int(np.searchsorted(self._firsts, position, side="right")) - 1
