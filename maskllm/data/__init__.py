"""Text in, batches of tokens out. Importing this package imports neither torch nor transformers."""

from maskllm.data.documents import Document
from maskllm.data.encoder import Encoder
from maskllm.data.opening import describe_store, is_store, sources_fingerprint
from maskllm.data.packing import require_segments
from maskllm.data.reader import check_sources, read_documents
from maskllm.data.samples import IGNORED, Batch, Samples, Splits
from maskllm.data.sources import absolute
from maskllm.data.splits import open_samples, open_splits
from maskllm.data.windows import token_samples

__all__ = [
    "IGNORED",
    "Batch",
    "Document",
    "Encoder",
    "Samples",
    "Splits",
    "absolute",
    "check_sources",
    "describe_store",
    "is_store",
    "open_samples",
    "open_splits",
    "read_documents",
    "require_segments",
    "sources_fingerprint",
    "token_samples",
]
