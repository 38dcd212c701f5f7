"""Finding the part of a corpus that is most like a sample: chunks, their embeddings, an index, a choice."""
