"""Options for indexing a corpus, and for selecting text from it."""

from dataclasses import dataclass

from maskllm.config.schema import Options, option
from maskllm.errors import UserError


@dataclass(frozen=True, kw_only=True)
class IndexOptions(Options):
    embedder: str = option(
        "sentence-transformers/all-MiniLM-L6-v2",
        "The sentence-transformers model that turns a chunk into a vector.",
    )
    chunk_tokens: int = option(64, "The most tokens in a chunk.", minimum=8, maximum=512)
    index_type: str = option(
        "",
        "Any string for FAISS's index_factory. Default: Flat, which is exact, up to a million chunks, and "
        "IVF with product quantisation above that.",
    )
    train_chunks: int = option(
        262_144, "How many chunks to sample for an index type that must be trained.", minimum=1
    )
    index_share: float = option(
        1.0, "Index only this share of the chunks, evenly spread.", above=0, maximum=1
    )


@dataclass(frozen=True, kw_only=True)
class SearchOptions(Options):
    like: tuple[str, ...] = option(
        (), "A sample of your domain, named as --data is. The corpus's nearest text is selected to learn on."
    )
    neighbours: int = option(20, "Chunks to save for each chunk of the sample.", minimum=1)
    candidates: int = option(
        200,
        "Chunks to ask the index for, before those of the sample chunk's own document are left out.",
        minimum=1,
        maximum=16_384,
    )
    nprobe: int = option(64, "Lists that an IVF index searches. More is slower and misses less.", minimum=1)
    ef_search: int = option(256, "Candidates that an HNSW index keeps while it searches.", minimum=1)

    def check(self) -> None:
        super().check()
        if self.neighbours > self.candidates:
            raise UserError(
                f"--neighbours are saved from --candidates. Set that to {self.neighbours} or more."
            )


@dataclass(frozen=True, kw_only=True)
class IndexPathOptions(Options):
    index: str = option("", "A folder that `maskllm index` wrote.")


@dataclass(frozen=True, kw_only=True)
class EmbedCommandOptions(Options):
    """`index` and `select` give this name their own meaning, so `Config` does not inherit this section."""

    workers: int = option(1024, "The most GPUs, or CPUs of a cluster, to embed on.", minimum=1)


@dataclass(frozen=True, kw_only=True)
class SelectCommandOptions(EmbedCommandOptions):
    max_tokens: int | None = option(None, "Write at most this many tokens, the nearest first.", minimum=1)
