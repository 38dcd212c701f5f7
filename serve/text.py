"""From token ids back to text, one token at a time."""

from collections.abc import Sequence
from functools import cached_property

from transformers import PreTrainedTokenizerBase

BROKEN = "\ufffd"  # what part of a character decodes to
_CONTEXT = 4
_MAX_PENDING = 32


class Vocabulary:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self.special = frozenset(tokenizer.all_special_ids) | {id for id, token in added if token.special}
        # SentencePiece drops a text's leading space, so a token is read after another one.
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._labels: dict[int, str] = {}

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def label(self, id: int) -> str:
        """A token's own text, wherever it stands."""
        if id not in self._labels:
            self._labels[id] = self.decode([*self._anchor, id]).removeprefix(self.decode(self._anchor))
        return self._labels[id]

    def pieces(self, ids: list[int]) -> list[str]:
        """The text that each token adds. A character split over tokens goes to the last of them."""
        skipped = int(ids[0] == self.tokenizer.bos_token_id)
        decoder = Decoder(self, [])
        pieces = [""] * skipped + [decoder.add(id) for id in ids[skipped:]]
        pieces[-1] += decoder.flush()
        return pieces

    @cached_property
    def colons_and_newlines(self) -> tuple[frozenset[int], frozenset[int]]:
        """The tokens that end with a colon, and those that start with a newline."""
        ids = range(len(self.tokenizer))
        return (
            frozenset(id for id in ids if self.label(id).endswith(":")),
            frozenset(id for id in ids if self.label(id).startswith("\n")),
        )


class Decoder:
    """Decodes the tokens that follow `before`, holding back a character until all its bytes have come."""

    def __init__(self, vocabulary: Vocabulary, before: list[int]) -> None:
        self._decode = vocabulary.decode
        self._pending: list[int] = []
        self._context = [id for id in before[-2 * _CONTEXT :] if id != vocabulary.tokenizer.bos_token_id]
        # With byte fallback, starting in the middle of a character would spoil those that follow it.
        while self._context and self._decode(self._context).startswith(BROKEN):
            del self._context[0]

    def add(self, id: int) -> str:
        self._pending.append(id)
        if len(self._pending) < _MAX_PENDING and self._decode(self._pending).endswith(BROKEN):
            return ""
        return self.flush()

    def flush(self) -> str:
        if not self._pending:
            return ""
        text = self._decode(self._context + self._pending)[len(self._decode(self._context)) :]
        self._context, self._pending = self._pending, []
        return text


class StopFilter:
    """Passes text on up to the first stop string, holding back what may turn out to begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.stopped = False

    def add(self, piece: str) -> str:
        text = self.held + piece
        # The one that is complete first wins, however the text was cut into pieces.
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            self.held, self.stopped = "", True
            return text[: min(found)[1]]
        open_ends = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        cut = next(open_ends, len(text))
        self.held = text[cut:]
        return text[:cut]
