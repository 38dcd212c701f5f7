"""The protocols: how each task turns data into windows of tokens, and how it says what it did."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase as Tokenizer

from maskllm.config.data import DataOptions, ObjectiveOptions, TextOptions
from maskllm.config.evaluate import EvalOptions
from maskllm.data import IGNORED, Document, Encoder, open_samples, read_documents
from maskllm.data.text.sources import find_sources
from maskllm.data.text.text_file import File, format_of
from maskllm.errors import UserError
from maskllm.evaluation import wikitext
from maskllm.evaluation.passages import Passage, Task, passage_task, passages_of, samples_task
from maskllm.evaluation.tokens import encode
from maskllm.evaluation.windows import Window, sliding_windows, window_stride
from maskllm.io.progress import progress_bar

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


def open_task(options: EvalOptions, tokenizer: Tokenizer, window: int) -> Task:
    window_stride(window, options.stride)
    if not options.data and options.task in HUB_DATA:
        options = replace(options, data=(HUB_DATA[options.task],))
    sources = find_sources(options.data)
    if any(source.weight for source in sources) and options.task != "perplexity":
        raise UserError(f"--task {options.task} scores one text, not a blend. Leave out the weights.")
    if options.task == "perplexity":
        ready = any(source.kind != "text" or source.weight for source in sources)
        reader = _stored_tokens if ready or options.objective != "causal" else _documents
        task = reader(options, tokenizer, window)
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
    pieces: list[Passage] = []
    encoders: dict[bool, Encoder] = {}
    left = options.max_tokens
    documents = _read(options, chats=bool(tokenizer.chat_template))
    for document in progress_bar(documents, desc="Tokenising", unit="document"):
        if document.is_example:
            chat = document.messages is not None
            if chat not in encoders:
                encoders[chat] = Encoder(tokenizer, chat)
            ids, labels = (torch.tensor(row[:left]) for row in encoders[chat].labelled(document))
        else:
            ids = labels = _tokens(tokenizer, document.text, left)
        found = passages_of(ids, labels, sliding_windows(len(ids), window, options.stride))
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
    return replace(passage_task(protocol, pieces), running_text=not encoders)


def _stored_tokens(options: EvalOptions, tokenizer: Tokenizer, window: int) -> Task:
    """Token stores, blends, and any data under another objective, in the windows that learning would see."""
    if options.stride:
        raise UserError("--stride needs text, not a token store or a blend. Give the text itself.")
    objective = vars(options.section(ObjectiveOptions))
    samples = open_samples(DataOptions(**vars(options.section(TextOptions)), **objective), tokenizer, window)
    scored = "the answers" if samples.traits.packed else "whole windows, each but for its first token"
    protocol = {
        "joiner": samples.traits.joiner,
        "bos": samples.traits.bos,
        "window": window,
        "stride": window,
    }
    if samples.traits.prompted:
        scored = "the targets, after prompts that attend both ways"
        protocol |= objective if options.objective == "span" else {"objective": options.objective}
    return samples_task(protocol | {"scored": scored}, samples)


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
        # The pruning papers' rule: no overlap, and the tail is dropped.
        windows = [Window(n, n + window, n + 1) for n in range(0, len(ids) - window + 1, window)]
        scored = "whole windows, each but for its first token"
        if not windows:
            raise UserError(
                f"Too little text: found {len(ids):,} tokens, and one window needs {window:,}. Give more "
                "text or a smaller --seq-len."
            )
    protocol = {"joiner": joiner, "bos": _bos(tokenizer, "once per stream"), "window": window}
    task = passage_task(
        protocol | {"stride": options.stride or window, "scored": scored}, passages_of(ids, ids, windows)
    )
    whole = words > 1 and not options.max_tokens
    return replace(task, tokens_per_word=(len(ids) - 1) / (words - 1) if whole else None, running_text=True)


def _joined_text(options: EvalOptions) -> tuple[str, str, int]:
    """The text, its joiner in words, and its count of words where the protocol uses one."""
    texts = _running_text(options, _read(options, keep_empty=options.task != "c4"))
    if options.task == "c4":
        documents = list(islice(texts, C4_DOCUMENTS))
        if len(documents) < C4_DOCUMENTS:
            log.warning("The papers' C4 has %d documents; this data has %d.", C4_DOCUMENTS, len(documents))
        return " ".join(documents), "one space", 0
    # The data is the whole file, or the hub's row for each line. A blank row is empty; in the file, a space.
    lines = [f"{line}\n" for text in texts for line in text.removesuffix("\n").split("\n")]
    if options.task == "wikitext2":
        return "\n\n".join(line if line.strip() else "" for line in lines), "two newlines between rows", 0
    raw = "".join(line if line.strip() else " \n" for line in lines)
    return wikitext.detokenise(raw), "none: the detokenised file", len(raw.strip().split(" "))


def _lambada(options: EvalOptions, tokenizer: Tokenizer, window: int) -> Task:
    """The target is what follows the last space, tokenised with its passage, as in lm-evaluation-harness."""
    parts = [part for source in find_sources(options.data) for part in source.parts]
    plain = all(isinstance(part, File) and format_of(part.name) == "text" for part in parts)
    pieces, left = [], options.max_tokens
    texts = _running_text(options, _read(options))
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
        pieces.append(Passage(ids, ids, len(ids) - target))
    protocol = {"joiner": "none: each passage on its own", "bos": _bos(tokenizer, "once per passage")}
    return passage_task(protocol | {"window": window, "stride": None, "scored": "the last word"}, pieces)


def _read(options: EvalOptions, **settings: bool) -> Iterator[Document]:
    """A text file is read no further than it can be scored."""
    return read_documents(options, longest=MAX_CHARACTERS + 1, **settings)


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
            f"One text has more characters than the limit of {MAX_CHARACTERS:,}. Score its start "
            "with --max-tokens, or all of it as a token store (`maskllm prepare`)."
        )
    return torch.tensor(encode(tokenizer, text)[:limit], dtype=torch.int64)


def _bos(tokenizer: Tokenizer, rule: str) -> str:
    return rule if len(encode(tokenizer, "a")) > len(tokenizer.tokenize("a")) else "never"
