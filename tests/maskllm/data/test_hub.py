"""`datasets` reads a local folder with the code with which it reads a hub repository."""

import gzip
import json

import datasets
import pytest

from maskllm.data import describe_store, read_documents
from maskllm.data.text import hub
from maskllm.errors import UserError
from support.data import options, store_writer, write_store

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


def test_a_store_is_not_reused_for_a_copy_that_has_changed(repository, tokenizer, tmp_path):
    store = write_store(tmp_path / "store", options(f"{repository}:en"), tokenizer)
    assert store_writer(store, options(f"{repository}:en"), tokenizer).finished
    (repository / "en" / "train-1.json.gz").write_bytes(gzip.compress(b'{"text": "new", "url": "u"}\n'))
    with pytest.raises(UserError, match="from other text"):
        store_writer(store, options(f"{repository}:en"), tokenizer)


def test_reading_goes_on_after_a_network_fault(repository, monkeypatch):
    rows, faults = hub.python_rows, [20, 20, 35]

    def failing(tables, fields):
        for number, row in enumerate(rows(tables, fields)):
            if faults[:1] == [number]:
                raise ConnectionError(f"lost at {faults.pop(0)}")
            yield row

    monkeypatch.setattr(hub, "python_rows", failing)
    monkeypatch.setattr(hub, "_PAUSES", (0, 0))
    settings = options(f"{repository}:en:validation", skip_bad=True)
    assert [d.text for d in read_documents(settings)] == [f"validation-0 row {row}" for row in range(50)]
    faults += [7, 7, 7]
    with pytest.raises(UserError, match=r"lost at 7\. Run the command again"):
        list(read_documents(settings))


def test_a_saved_data_set_gives_its_train_split_and_none_of_its_caches(tmp_path, caplog):
    splits = {
        name: datasets.Dataset.from_dict({"text": [f"{name} a", f"{name} b"]}) for name in ("test", "train")
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "both")
    datasets.load_from_disk(tmp_path / "both").map(lambda row: {"text": row["text"].upper()})
    for folder, split in (("both", "train"), ("both/test", "test")):
        assert [d.text for d in read_documents(options(tmp_path / folder))] == [f"{split} a", f"{split} b"]
    assert "Of the splits" in caplog.text
    datasets.DatasetDict(a=splits["test"], b=splits["test"]).save_to_disk(tmp_path / "no train")
    with pytest.raises(UserError, match="has the splits a, b"):
        next(read_documents(options(tmp_path / "no train")))
