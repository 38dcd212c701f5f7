"""`datasets` reads a local folder with the code with which it reads a hub repository."""

import gzip
import json

import datasets
import pytest

from maskllm.data import describe_store, read_documents
from maskllm.errors import UserError
from support.data import options, write_store

CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train, path: "en/train-*.json.gz"}
  - {split: validation, path: "en/validation-*.json.gz"}
---
"""


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set" / "en").mkdir(parents=True)
    (tmp_path / "set" / "README.md").write_text(CARD)
    for name in ("train-0", "train-1", "train-2", "validation-0"):
        lines = "".join(json.dumps({"text": f"{name} row {row}", "url": "u"}) + "\n" for row in range(50))
        (tmp_path / "set" / "en" / f"{name}.json.gz").write_bytes(gzip.compress(lines.encode()))
    return tmp_path / "set"


def test_a_config_and_split_are_read_in_order(repository):
    found = [document.text for document in read_documents(options(f"{repository}:en"))]
    assert found == [f"train-{shard} row {row}" for shard in range(3) for row in range(50)]
    assert next(read_documents(options(f"{repository}:en:validation"))).text == "validation-0 row 0"


def test_only_the_shards_that_max_tokens_needs_are_read(repository, tokenizer, tmp_path):
    last = repository / "en" / "train-2.json.gz"
    last.write_bytes(last.read_bytes()[:60])
    store = write_store(tmp_path / "some", options(f"{repository}:en", max_tokens=600), tokenizer)
    assert describe_store(store)["tokens"] == 600
    with pytest.raises(UserError, match="shard 2, row 1: the file is truncated"):
        write_store(tmp_path / "all", options(f"{repository}:en"), tokenizer)


def test_an_unknown_name_or_config_is_refused(repository):
    for name in ("nobody/nothing", f"{repository}:fr"):
        with pytest.raises(UserError, match="cannot be loaded as a data set"):
            next(read_documents(options(name)))
