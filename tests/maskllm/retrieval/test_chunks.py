import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from maskllm.data.tokens.corpus import Corpus
from maskllm.retrieval.choice import SHARED_TOKENS, HeldOut
from maskllm.retrieval.chunks import Chunks

LENGTHS = st.lists(st.integers(0, 30), min_size=1, max_size=8).filter(sum)


def corpus_of(documents):
    return Corpus("text", "", np.concatenate(documents), np.cumsum([len(document) for document in documents]))


@given(st.lists(LENGTHS, min_size=1, max_size=3), st.integers(1, 12), st.floats(0, 1))
def test_chunks_hold_every_token_once_and_never_cross_a_document(sources, size, share):
    spans, expected = [], []
    for source, lengths in enumerate(sources):
        documents = np.split(1000 * source + np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
        stop = max(1, round(share * sum(lengths)))
        spans.append((corpus_of(documents), range(stop)))
        expected += [kept.tolist() for own in documents if len(kept := own[own % 1000 < stop])]
    chunks, found = Chunks(spans, size, None), {}
    for chunk in range(len(chunks)):
        found.setdefault(int(chunks.documents(chunk)), []).append(chunks.tokens(chunk).tolist())
    assert list(found.values()) == [[own[n : n + size] for n in range(0, len(own), size)] for own in expected]


def test_held_out_text_is_found_wherever_a_copy_starts():
    long, short = np.arange(100), np.arange(500, 510)
    is_copy = HeldOut(Chunks([(corpus_of([long, short]), range(110))], 64, None))
    assert is_copy(np.r_[900, 901, long[7 : 7 + SHARED_TOKENS], 902]) and is_copy(short)
    assert not is_copy(np.r_[900, 901, long[7 : 6 + SHARED_TOKENS], 902]) and not is_copy(short + 1)
