"""The protocols: how each task turns data into windows of tokens, and how it says what it did."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from maskllm.config.data import DataOptions
from maskllm.config.evaluate import EvalOptions
from maskllm.config.schema import options_of
from maskllm.data import IGNORED, Batch, Document, Encoder, Samples, open_samples, read_documents
from maskllm.data.parts import File, format_of
from maskllm.data.sources import find_sources
from maskllm.errors import UserError
from maskllm.evaluation import wikitext
from maskllm.evaluation.score import sample_batches
from maskllm.evaluation.tokens import adds_bos, encode
from maskllm.evaluation.windows import Window, sliding_windows, whole_windows, window_stride
from maskllm.progress import progress_bar

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

log = logging.getLogger(__name__)

HUB_DATA = {
    "wikitext2": "Salesforce/wikitext:wikitext-2-raw-v1:test",
    "wikitext103": "Salesforce/wikitext:wikitext-103-v1:test",
    "c4": "allenai/c4:en:validation",
    "lambada": "EleutherAI/lambada_openai:default:test",
}
C4_DOCUMENTS, C4_WINDOWS = 1100, 256
# A text is tokenised in one call, which takes about a hundred bytes of memory for each character.
MAX_CHARACTERS = 20_000_000
LONGEST_TOKEN = 32  # characters, on average: spares tokenising a whole book to score its first page


class Piece(NamedTuple):
    """One window. Its labels before `first` are not scored."""

    ids: Tensor
    labels: Tensor
    first: int


@dataclass(frozen=True)
class Task:
    protocol: dict[str, Any]  # all that is needed to compare the result with another
    windows: int
    batches: Callable[[int], Iterator[Batch]]  # of about so many tokens
    tokens_per_word: float | None = None  # for WikiText-103's adjusted perplexity
    samples: Samples | None = None  # if the data was tokens already


def open_task(options: EvalOptions, tokenizer: Tokenizer, window: int) -> Task:
    window_stride(window, options.stride)
    if not options.data and options.task in HUB_DATA:
        options = replace(options, data=(HUB_DATA[options.task],))
    sources = find_sources(options.data)
    if any(source.weight for source in sources) and options.task != "perplexity":
        raise UserError(f"--task {options.task} scores one text, not a blend. Leave out the weights.")
    if options.task == "perplexity":
        ready = any(source.kind != "text" or source.weight for source in sources)
        task = (_stored_tokens if ready else _documents)(options, tokenizer, window)
    else:
        task = (_lambada if options.task == "lambada" else _stream)(options, tokenizer, window)
    if not task.windows:
        raise UserError(f"{' '.join(options.data)} has no token to score. Give a text of two tokens or more.")
    hub_split = options.data[0].rpartition(":")[2] if options.data[0] in HUB_DATA.values() else None
    facts = {"task": options.task, "data": list(options.data), "split": hub_split or "all that was given"}
    limit = {"max_tokens": options.max_tokens} if options.max_tokens else {}
    return replace(task, protocol=facts | limit | task.protocol)


def _documents(options: EvalOptions, tokenizer: Tokenizer, window: int) -> Task:
    """Each document on its own, as the server scores a text. Of a chat, only the answers are scored."""
    pieces: list[Piece] = []
    encoders: dict[bool, Encoder] = {}
    left = options.max_tokens
    for document in progress_bar(read_documents(options), desc="Tokenising", unit="document"):
        if document.is_example:
            chat = document.messages is not None
            if chat not in encoders:
                encoders[chat] = Encoder(tokenizer, chat)
            ids, labels = (torch.tensor(row[:left]) for row in encoders[chat].labelled(document))
        else:
            ids = labels = _tokens(tokenizer, document.text, left)
        found = _pieces(ids, labels, sliding_windows(len(ids), window, options.stride))
        pieces += [piece for piece in found if (piece.labels[piece.first :] != IGNORED).any()]
        if left is not None and (left := left - len(ids)) <= 0:
            break
    protocol = {
        "joiner": "none: each document on its own",
        "bos": "as the chat template" if True in encoders else _bos(tokenizer, "once per document"),
        "window": window,
        "stride": window_stride(window, options.stride),
        "scored": "the answers" if encoders else "every token but a document's first",
    }
    return _task(protocol, pieces)


def _stored_tokens(options: EvalOptions, tokenizer: Tokenizer, window: int) -> Task:
    """Token stores and blends, in the windows that learning would see."""
    if options.stride:
        raise UserError("--stride needs text, not a token store or a blend. Give the text itself.")
    shared = options_of(DataOptions).keys() & options_of(EvalOptions).keys()
    samples = open_samples(DataOptions(**{key: getattr(options, key) for key in shared}), tokenizer, window)
    scored = "the answers" if samples.packed else "whole windows, each but for its first token"
    protocol = {"joiner": samples.joiner, "bos": samples.bos, "window": window, "stride": window}
    batches = partial(sample_batches, samples, len(samples))
    return Task(protocol | {"scored": scored}, len(samples), batches, samples=samples)


def _stream(options: EvalOptions, tokenizer: Tokenizer, window: int) -> Task:
    """WikiText and C4: all the text as one stream of tokens."""
    text, joiner, words = _joined_text(options)
    limit = options.max_tokens
    if options.task == "c4":
        limit = min(limit or C4_WINDOWS * window, C4_WINDOWS * window)
    ids = _tokens(tokenizer, text, limit)
    if options.stride or options.task == "wikitext103":
        # Megatron's rule: the model reads a whole window, and the token after it is the last label.
        windows, scored = sliding_windows(len(ids), window + 1, options.stride), "every token but the first"
    else:
        windows, scored = whole_windows(len(ids), window), "whole windows, each but for its first token"
        if not windows:
            raise UserError(
                f"Too little text: found {len(ids):,} tokens, and one window needs {window:,}. Give more "
                "text or a smaller --seq-len."
            )
    protocol = {"joiner": joiner, "bos": _bos(tokenizer, "once per stream"), "window": window}
    task = _task(
        protocol | {"stride": options.stride or window, "scored": scored}, _pieces(ids, ids, windows)
    )
    whole = words > 1 and not options.max_tokens
    return replace(task, tokens_per_word=(len(ids) - 1) / (words - 1)) if whole else task


def _joined_text(options: EvalOptions) -> tuple[str, str, int]:
    """The text, its joiner in words, and its count of words where the protocol uses one."""
    texts = _running_text(options, read_documents(options, keep_empty=options.task != "c4"))
    if options.task == "c4":
        documents = list(islice(texts, C4_DOCUMENTS))
        if len(documents) < C4_DOCUMENTS:
            log.warning("The papers' C4 has %d documents; this data has %d.", C4_DOCUMENTS, len(documents))
        return " ".join(documents), "one space", 0
    lines = wikitext.lines_of(texts)
    if options.task == "wikitext2":
        return wikitext.joined_rows(lines), "two newlines between rows", 0
    raw = wikitext.raw_file(lines)
    return wikitext.detokenise(raw), "none: the detokenised file", len(raw.strip().split(" "))


def _lambada(options: EvalOptions, tokenizer: Tokenizer, window: int) -> Task:
    """The target is what follows the last space, tokenised with its passage, as in lm-evaluation-harness."""
    parts = [part for source in find_sources(options.data) for part in source.parts]
    plain = all(isinstance(part, File) and format_of(part.name) == "text" for part in parts)
    pieces, left = [], options.max_tokens
    texts = _running_text(options, read_documents(options))
    passages = (x.rstrip() for text in texts for x in (text.split("\n") if plain else [text]) if x.strip())
    for passage in progress_bar(passages, desc="Tokenising", unit="passage"):
        ids, context = _tokens(tokenizer, passage), passage.rpartition(" ")[0].rstrip()
        target = len(ids) - len(encode(tokenizer, context)) if context else 0
        if not 0 < target <= window:
            raise UserError(
                f"The passage {passage[:40]!r} has no last word that can be predicted from words before it. "
                "LAMBADA needs one passage in each record or line."
            )
        if left is not None and (left := left - len(ids)) < 0:
            break
        ids = ids[-window - 1 :]
        pieces.append(Piece(ids, ids, len(ids) - target))
    protocol = {"joiner": "none: each passage on its own", "bos": _bos(tokenizer, "once per passage")}
    return _task(protocol | {"window": window, "stride": None, "scored": "the last word"}, pieces)


def _running_text(options: EvalOptions, documents: Iterator[Document]) -> Iterator[str]:
    size = 0
    for document in documents:
        if document.is_example:
            raise UserError(f"--task {options.task} needs plain text. Score chats with --task perplexity.")
        if (size := size + len(document.text)) > MAX_CHARACTERS:
            raise UserError(
                f"--task {options.task} reads at most {MAX_CHARACTERS:,} characters. Give the test split."
            )
        yield document.text


def _tokens(tokenizer: Tokenizer, text: str, limit: int | None = None) -> Tensor:
    text = text[: None if limit is None else LONGEST_TOKEN * (limit + 100)]
    if len(text) > MAX_CHARACTERS:
        raise UserError(
            f"One text has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Score its start "
            "with --max-tokens, or all of it as a token store (`maskllm prepare`)."
        )
    return torch.tensor(encode(tokenizer, text)[:limit], dtype=torch.int64)


def _bos(tokenizer: Tokenizer, rule: str) -> str:
    return rule if adds_bos(tokenizer) else "never"


def _pieces(ids: Tensor, labels: Tensor, windows: list[Window]) -> list[Piece]:
    return [Piece(ids[start:end], labels[start:end], first - start) for start, end, first in windows]


def _task(protocol: dict[str, Any], pieces: list[Piece]) -> Task:
    longest_first = sorted(pieces, key=lambda piece: -len(piece.ids))
    return Task(protocol, len(pieces), partial(_batches, longest_first))


def _batches(pieces: list[Piece], tokens: int) -> Iterator[Batch]:
    """Padding goes on the right, where a causal model cannot see it, so no attention mask is needed."""
    start = 0
    while start < len(pieces):
        rows = pieces[start : start + max(1, tokens // len(pieces[start].ids))]
        labels = pad_sequence([row.labels for row in rows], batch_first=True, padding_value=IGNORED)
        labels[torch.arange(labels.shape[1]) < torch.tensor([[row.first] for row in rows])] = IGNORED
        yield Batch(pad_sequence([row.ids for row in rows], batch_first=True), labels)
        start += len(rows)
