"""From a source of any kind to its tokens, and describing tokens on disk."""

from __future__ import annotations

import logging
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

from maskllm.config.data import DataOptions, TextOptions
from maskllm.data import manifest
from maskllm.data.text.sources import Source, find_sources, find_tokens
from maskllm.data.text.text_file import HASHED
from maskllm.data.tokens.corpus import Corpus
from maskllm.data.tokens.encoder import Encoder
from maskllm.data.tokens.megatron import open_megatron
from maskllm.data.tokens.store import Store
from maskllm.data.tokens.writer import OUTDATED, StoreWriter, in_place
from maskllm.errors import UserError
from maskllm.io.digest import digest
from maskllm.io.progress import progress_bar
from maskllm.io.scratch import Scratch
from maskllm.io.storage import Location

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)


def open_corpus(
    source: Source, options: TextOptions, tokenizer: PreTrainedTokenizerBase, max_tokens: int | None
) -> Corpus:
    """Text is tokenised here, into a temporary store with the very bytes that `prepare` would write."""
    if source.kind == "megatron":
        return _open_megatron(source.name, Encoder(tokenizer), tokenizer)
    if source.kind == "store":
        store = Store(source.name)
        _require_tokenizer(source.name, store.manifest, tokenizer)
        if store.manifest.examples and store.manifest.origin.rules < manifest.RULES:
            log.warning(OUTDATED, source.name)
        return store.corpus()
    scratch = Scratch()
    writer = StoreWriter(source, options, tokenizer, Location(scratch.path / "tokens"), max_tokens)
    writer.write(in_place(writer))
    return Store(source.name, scratch.path / "tokens", keep_alive=scratch).corpus()


def _require_tokenizer(name: str, stored: manifest.Manifest, tokenizer: PreTrainedTokenizerBase) -> None:
    chat = stored.tokenizer.has_template and bool(tokenizer.chat_template)
    ours = Encoder(tokenizer, chat).record(stored.examples)
    if ours.fingerprint != stored.tokenizer.fingerprint:
        same_words = ours.fingerprint.partition("+")[0] == stored.tokenizer.fingerprint.partition("+")[0]
        raise UserError(
            f"{name} was made with another {'chat template' if same_words else 'tokenizer'} (that of "
            f"{stored.tokenizer.name}) than that of {ours.name}. Prepare the text again with this model."
        )


def _open_megatron(prefix: str, encoder: Encoder, tokenizer: PreTrainedTokenizerBase) -> Corpus:
    corpus = open_megatron(prefix, encoder.vocabulary)
    sample = corpus.tokens[: 1 << 20]  # refuses ids beyond the vocabulary now, and not in the middle of a run
    lasts = {int(sample[end - 1]) for end in corpus.ends[:100] if 0 < end <= len(sample)}
    if len(corpus.ends) >= 10 and len(lasts) == 1 and not lasts & set(tokenizer.added_tokens_decoder):
        log.warning(
            "%s may come from another tokenizer: its documents end in the token %d, which is no special "
            "token of this one. It starts with %r.",
            prefix,
            *lasts,
            tokenizer.decode([max(token, ~token) for token in sample[:24].tolist()]),
        )
    return replace(corpus, bos_id=encoder.bos_id)


def sources_fingerprint(options: DataOptions) -> str:
    """Changes with the data's content, and not with its path. Past the first gigabyte, only sizes count."""
    found: list[object] = []
    for words in (options.data, options.validation_data, options.test_data):
        for source in find_sources(words) if words else []:
            read = accumulate(part.size for part in source.parts)
            found += [
                p.identity() if n <= HASHED else p.size for p, n in zip(source.parts, read, strict=True)
            ]
            if source.kind == "store":
                found.append(manifest.load(Location(source.name) / manifest.STORE).shards)
            elif source.kind == "megatron":
                found.append(open_megatron(source.name).fingerprint)
            found.append(source.weight)
        found.append("end")
    return digest(found)


def is_store(path: str | Path) -> bool:
    """Whether a path names tokens: a store (finished or not), a prepared blend or a Megatron data set."""
    location = Location(path)
    if location.name.endswith(".bin"):  # PyTorch's weights end so too
        return Location(f"{str(location)[:-4]}.idx").exists()
    if location.is_folder():
        names = {child.name for child in location.children()}
        paired = any(name.endswith(".idx") and f"{name[:-4]}.bin" in names for name in names)
        return paired or not names.isdisjoint(manifest.RECORDS)
    return bool(find_tokens(str(path)))


def describe_store(path: str | Path) -> dict[str, Any]:
    """Verify the tokens at a path that `is_store`, and say what they are."""
    sources = find_sources([str(path)])
    if len(sources) == 1:
        return _describe(sources[0])
    members = [{"path": source.name, "weight": source.weight, **_describe(source)} for source in sources]
    totals = {key: sum(member[key] for member in members) for key in ("documents", "tokens")}
    return {"format": "blend", **totals, "sources": members}


def _describe(source: Source) -> dict[str, Any]:
    if source.kind == "megatron":
        corpus = open_megatron(source.name)
        content = "examples" if corpus.examples else "text"
        return {
            "format": "megatron",
            "content": content,
            "documents": len(corpus.ends),
            "tokens": len(corpus.tokens),
        }
    store = Store(source.name)
    stored = store.manifest
    for index in progress_bar(range(len(stored.shards)), desc="Verifying", unit="shard"):
        store.verify(index)
    return {
        "format": "maskllm-tokens",
        "content": "examples" if stored.examples else "text",
        "documents": stored.documents,
        "tokens": stored.tokens,
        "skipped": stored.origin.skipped,
        "source": stored.origin.data,
        "tokenizer": stored.tokenizer.name,
        "joiner": stored.tokenizer.joiner,
        "bos": stored.tokenizer.bos,
        "dtype": stored.dtype,
        "shards": len(stored.shards),
    }
