"""The text of the retrieval benchmarks: web pages with a little Python among them, and a sample of Python."""

import json
import random
from pathlib import Path

from learning_runs import python_source

from maskllm.config.data import TextOptions
from maskllm.data import read_documents

CODE_SHARE, SAMPLE_TOKENS = 0.05, 20_000
LONGEST_FILE = 20_000  # characters, so that the code comes from many files


def write_texts(path, texts):
    Path(path).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


def code_corpus(web, tokenizer, tokens, folder):
    """The corpus, the sample and held-out code, which do not overlap; and which documents are code."""

    def first(texts, count):
        taken = []
        while count > 0 and (text := next(texts, None)):
            taken.append(text)
            count -= len(tokenizer(text, verbose=False).input_ids)
        return taken

    def read(path):
        return (document.text for document in read_documents(TextOptions(data=(path,))))

    files = python_source(folder)
    code = (text for text in read(files["data"]) if len(text) < LONGEST_FILE)
    files["like"] = write_texts(f"{folder}/sample.jsonl", first(code, SAMPLE_TOKENS))
    documents = [(text, True) for text in first(code, CODE_SHARE * tokens)]
    documents += [(text, False) for text in first(read(web), (1 - CODE_SHARE) * tokens)]
    random.Random(0).shuffle(documents)
    files["data"] = write_texts(f"{folder}/corpus.jsonl", [text for text, _ in documents])
    return files, [is_code for _, is_code in documents]
