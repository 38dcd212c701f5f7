"""From token ids back to text, one token at a time."""

from collections.abc import Sequence
from functools import cache, cached_property
from itertools import zip_longest

from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerBase

BROKEN = "\ufffd"  # what part of a character decodes to
_MAX_HELD = 32  # tokens; bytes that never form a character must not hold a stream back


class Vocabulary:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self.special = frozenset(tokenizer.all_special_ids) | {id for id, token in added if token.special}
        # SentencePiece drops a text's leading space, so tokens in mid-text are decoded after this one.
        self.anchor = tokenizer.encode("a", add_special_tokens=False)
        self.label = cache(lambda id: self.mid_text([id]))
        tokens = tokenizer.get_vocab()
        self.longest_token = max(map(len, tokens))  # in characters, or more
        # DecodeStream takes only a Rust tokenizer. This one calls `decode_chain`, so Python ones work too.
        self.adapter = Tokenizer(models.WordLevel({str(id): id for id in tokens.values()}))
        self.adapter.decoder = decoders.Decoder.custom(self)

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def decode_chain(self, ids: list[str]) -> list[str]:
        return [self.decode(list(map(int, ids)))]

    def mid_text(self, ids: list[int]) -> str:
        return self.decode(self.anchor + ids).removeprefix(self.decode(self.anchor))

    def pieces(self, ids: list[int], after: list[int] | None = None) -> list[str]:
        """The text that each token adds. A character split over tokens goes to the last of them.

        A text's leading BOS adds none, and neither does a special token in a reply `after` a prompt.
        """
        decoder = Decoder(self, after or [])
        silent = [id in self.special for id in ids] if after else [ids[0] == self.tokenizer.bos_token_id]
        pieces = ["" if skip else decoder.add(id) for id, skip in zip_longest(ids, silent)]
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
        self._vocabulary, self._held = vocabulary, list[int]()
        at_start = before in ([], [vocabulary.tokenizer.bos_token_id])
        self._stream = decoders.DecodeStream([] if at_start else vocabulary.anchor)

    def add(self, id: int) -> str:
        self._held.append(id)
        try:
            piece: str | None = self._stream.step(self._vocabulary.adapter, id)
        except Exception:  # DecodeStream has no narrower type for invalid bytes that spoil earlier text
            return self.flush()
        if piece:
            self._held = []
        return piece or (self.flush() if len(self._held) >= _MAX_HELD else "")

    def flush(self) -> str:
        held, self._held, self._stream = self._held, [], decoders.DecodeStream(self._vocabulary.anchor)
        return self._vocabulary.mid_text(held)


class StopFilter:
    """Passes text on up to the first stop string, holding back what may turn out to begin one."""

    def __init__(self, stops: Sequence[str], keep_stop: bool = False) -> None:
        self._stops, self._keep_stop = stops, keep_stop
        self.held = ""
        self.stopped = ""  # the stop string, once one has come

    def add(self, piece: str, may_stop: bool = True) -> str:
        text = self.held + piece
        # Of those that end in this piece, the one that is complete first wins, and then the one listed first.
        starts = {stop: text.find(stop, max(0, len(self.held) - len(stop) + 1)) for stop in self._stops}
        ends = {stop: start + len(stop) for stop, start in starts.items() if start >= 0}
        if ends and may_stop:
            self.held, self.stopped = "", min(ends, key=ends.__getitem__)
            return text[: (ends if self._keep_stop else starts)[self.stopped]]
        open_ends = (i for i in range(len(text)) if any(s[:-1].startswith(text[i:]) for s in self._stops))
        cut = next(open_ends, len(text))
        self.held = text[cut:]
        return text[:cut]
