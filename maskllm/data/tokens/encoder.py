"""Documents to token ids."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from maskllm.data.manifest import TokenizerRecord
from maskllm.data.text.documents import Broken, Document, Problems
from maskllm.data.text.fields import is_scored
from maskllm.data.tokens.chat import render_chat
from maskllm.data.tokens.corpus import IGNORED
from maskllm.data.tokens.word_cache import WordTokenizer, splits_at_gaps
from maskllm.errors import UserError
from maskllm.io.digest import digest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Tokenizers with one vocabulary can still split or normalise differently.
_PROBE = "The 12345 naïve CAFÉS weren't  open.\n\n\tx = f(y); 日本語 Привет 🙂 \ufb01n"
_LEAD = "a"


class Encoder:
    """A document is [BOS] text EOS: BOS only if the tokenizer adds one, and neither of them twice.

    For running text it holds only the Rust tokenizer, so that workers start without importing transformers.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, chat: bool = False) -> None:
        self.name = str(tokenizer.name_or_path) or "this tokenizer"
        self._backend, self._words = _backend_of(tokenizer)
        self._tokenizer: Any = tokenizer if chat or self._backend is None else None
        if chat and not tokenizer.chat_template:
            raise UserError(
                f"The data holds chats or instructions, and {self.name} has no chat template. Use the "
                'instruction-tuned model, or give records of "prompt" and "completion", or plain text.'
            )
        if chat and self._backend is None:
            raise UserError(
                f"Chats need a fast tokenizer, and {self.name} has none. Give prompts and targets."
            )
        vocabulary = sorted((index, token) for token, index in tokenizer.get_vocab().items())
        self.vocabulary = vocabulary[-1][0] + 1
        self._added, self._problems = set(tokenizer.added_tokens_decoder), Problems(skip_bad=False)

        # What it really adds counts: some tokenizers have a BOS and do not use it.
        bare, marked = self._encode(["word"])[0], list(tokenizer("word")["input_ids"])
        before = next((n for n in range(len(marked)) if marked[n : n + len(bare)] == bare), 0)
        self._opening: list[int] = marked[:before]
        bos, eos = (self._opening[0] if before else tokenizer.bos_token_id), tokenizer.eos_token_id
        self._eos: int | None = eos
        # Where one token is both, one of it stands between two documents.
        self._closing = [] if eos is None or (before and bos == eos) else [eos]
        self._doubled = bos if before or bos == eos else None
        self.bos_id: int | None = bos if before or bos != eos else None

        self._fingerprint = _hashed((vocabulary, self._encode([_PROBE])[0], self._opening, eos))[:16]
        self._own_template = _hashed(tokenizer.chat_template)[:8]
        self._template = self._own_template if chat else ""

    def written(self, document: Document, prompt: list[int], reply: list[int]) -> dict[str, Any]:
        """What a record holds, so that it is learned as the tokens that a model wrote, and not as their text.

        The seal breaks if the record is edited or is read for another tokenizer. The text then counts.
        """
        turns = [
            (turn["role"], turn["content"], turn.get("reasoning"), is_scored(turn), _functions(turn))
            for turn in document.messages or ()
        ]
        shown = (self._own_template, turns, document.tools) if turns else (document.prompt, document.text)
        return {"seal": digest(self._fingerprint, shown, prompt, reply), "prompt": prompt, "reply": reply}

    def _as_written(self, document: Document) -> tuple[list[int], list[int]] | None:
        if not (found := document.written):
            return None
        ids = found.get("prompt"), found.get("reply")
        return ids if self.written(document, *ids) == found else None

    def record(self, examples: bool) -> TokenizerRecord:
        fingerprint = "+".join(filter(None, [self._fingerprint, self._template]))
        between = "EOS" if self._closing else "BOS" if self._opening else "none"
        joiner = "separate segments" if examples or self._template else between
        bos = "as the chat template" if self._template else "once per document" if self._opening else "never"
        return TokenizerRecord(self.name, fingerprint, self.bos_id, joiner, bos)

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if self._backend is None:
            return list(self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])
        if self._words:
            return self._words.encode(texts)
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _opened(self, ids: list[int]) -> list[int]:
        skip = next((n for n, token in enumerate(ids) if token != self._doubled), len(ids))
        return self._opening + ids[skip:]

    def _closed(self, ids: list[int], closing: list[int]) -> list[int]:
        while ids and ids[-1] == self._eos:
            ids.pop()
        return ids + closing

    def texts(self, documents: Sequence[Document]) -> list[list[int]]:
        """The ids of running text, or of pieces of it."""
        # A word goes before a later piece and is dropped again, since some tokenizers mark a text's start.
        leads = [not document.starts and document.text.startswith(" ") for document in documents]
        *encoded, lead = self._encode(
            [*(_LEAD * n + d.text for n, d in zip(leads, documents, strict=True)), _LEAD]
        )
        for index, document in enumerate(documents):
            written = self._as_written(document)
            ids = [*written[0], *written[1]] if written else encoded[index]
            ids = self._opened(ids) if document.starts else ids[len(lead) * leads[index] :]
            encoded[index] = self._closed(ids, self._closing) if document.ends else ids
        return encoded

    def example(self, document: Document) -> tuple[NDArray[np.int64], list[str]]:
        """The ids of an example, with ~id for each token that is not scored, and notes for the user."""
        if written := self._as_written(document):
            return np.array([~token for token in written[0]] + written[1], dtype=np.int64), []
        if document.messages is None:
            prompt, target = self._pair(document.prompt or "", document.text)
            target = self._closed(target, [] if self._eos is None else [self._eos])
            return np.array([~token for token in self._opened(prompt)] + target, dtype=np.int64), []
        if not self._template:
            raise Broken("a chat among prompts and targets; give them as two sources with weights")
        chat = render_chat(self._tokenizer, document)
        encoding = self._backend.encode(chat.text, add_special_tokens=False)  # the template writes its own
        ids, places = np.array(encoding.ids, dtype=np.int64), np.array(encoding.offsets).reshape(-1, 2)
        starts, stops = np.ascontiguousarray(places.T)
        scored = np.zeros(len(ids), dtype=bool)
        for start, stop, rewritten in chat.answers:
            first, end = int(stops.searchsorted(start, "right")), int(starts.searchsorted(stop))
            if rewritten:  # the two endings may agree up to the middle of a token
                end = int(stops.searchsorted(stop, "right"))
                while end > first and not chat.text[starts[end - 1] : stops[end - 1]].strip():
                    end -= 1
                end += end < len(ids) and ids[end] in self._added and ids[end - 1] not in self._added
            scored[first:end] = True
        return np.where(scored, ids, ~ids), chat.notes

    def _pair(self, prompt: str, target: str) -> tuple[list[int], list[int]]:
        """Tokenised apart, as in generation, unless that adds a space as SentencePiece does before a text."""
        before, after, joined = self._encode([prompt, target, prompt + target])
        decode = (self._backend or self._tokenizer).decode
        if before + after == joined or decode(before + after) == decode(joined):
            return before, after
        shared = len(commonprefix([before, joined]))  # noqa: RUF071 (not paths)
        return joined[:shared], joined[shared:]

    def labelled(self, document: Document) -> tuple[list[int], list[int]]:
        """A whole document's `input_ids` and `labels`, as they are learned from."""
        try:
            ids, notes = self.example(document) if document.is_example else (self.texts([document])[0], [])
        except Broken as error:
            raise UserError(f"The record at line {document.line} is unusable: {error}. Repair it.") from error
        for notice in document._replace(notes=tuple(notes)).notices("The data"):
            self._problems.meet(notice)
        marked = list(map(int, ids))
        labels = [IGNORED if token < 0 or token == self.bos_id else token for token in marked]
        return [max(token, ~token) for token in marked], labels


def _hashed(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def _functions(turn: dict[str, Any]) -> list[Any]:
    return [call["function"] for call in turn.get("tool_calls", ())]


def _backend_of(tokenizer: PreTrainedTokenizerBase) -> tuple[Any, WordTokenizer | None]:
    """A copy without the truncation and padding that a tokenizer.json, or an earlier call, may have set."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return None, None
    description = backend.to_str()
    copy = type(backend).from_str(description)
    copy.no_truncation()
    copy.no_padding()
    return copy, WordTokenizer(copy) if splits_at_gaps(description) else None
