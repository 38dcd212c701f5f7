"""Text in, batches of tokens out. Importing this package imports neither torch nor transformers."""

from maskllm.data.samples.base import Batch, Samples, Splits
from maskllm.data.samples.splits import open_samples, open_splits
from maskllm.data.samples.windows import token_samples
from maskllm.data.survey import holds_only_prompts, windows_needed
from maskllm.data.text.documents import Document
from maskllm.data.text.reader import check_sources, read_documents, read_prompts
from maskllm.data.tokens.corpus import IGNORED, scored_runs
from maskllm.data.tokens.encoder import Encoder
from maskllm.data.tokens.from_sources import describe_store, is_store, sources_fingerprint

__all__ = [
    "IGNORED",
    "Batch",
    "Document",
    "Encoder",
    "Samples",
    "Splits",
    "check_sources",
    "describe_store",
    "holds_only_prompts",
    "is_store",
    "open_samples",
    "open_splits",
    "read_documents",
    "read_prompts",
    "scored_runs",
    "sources_fingerprint",
    "token_samples",
    "windows_needed",
]
