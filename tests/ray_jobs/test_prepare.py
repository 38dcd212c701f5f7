import gzip
import os
import shutil

import pytest

from maskllm.config import Config
from maskllm.data import describe_store, open_samples, open_splits
from maskllm.data import prepare as stage
from maskllm.data.tokens import writer
from maskllm.errors import UserError
from maskllm.model.loading import load_tokenizer
from ray_jobs.cluster import connection
from support.cli import run_cli, run_json
from support.data import contents, jsonl, options, write_store
from support.models import english

PARAGRAPHS = [paragraph for paragraph in english().split("\n\n") if paragraph.strip()]


@pytest.fixture(scope="module")
def cluster(request):
    if shutil.which("weed"):
        request.getfixturevalue("s3")  # Ray's workers take its address from the environment as they start
    with connection.connect(Config()):
        yield


@pytest.fixture
def ray(cluster, monkeypatch):
    """Sends even the smallest input through Ray Data."""
    monkeypatch.setattr(stage, "SMALL", 0)


@pytest.fixture
def no_ray(monkeypatch):
    monkeypatch.delattr(connection, "connect")


def test_any_number_of_workers_gives_the_same_bytes(ray, tmp_path, tiny_llama, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_TOKENS", 200_000)
    (tmp_path / "text").mkdir()
    lines = jsonl(tmp_path / "lines", PARAGRAPHS * 15).read_bytes()
    (tmp_path / "text" / "c4-train.00000-of-00002.json.gz").write_bytes(gzip.compress(lines, 1))
    (tmp_path / "text" / "long.txt").write_text(english() * 6)
    config = Config(model=str(tiny_llama), data=str(tmp_path / "text"))
    expected = contents(write_store(tmp_path / "alone", config, load_tokenizer(config)))
    assert len(expected) > 3
    for workers in (1, 2):
        flags = ("--data", *config.data, "--workers", workers, "--out", tmp_path / str(workers))
        result = run_json("prepare", "--model", tiny_llama, *flags)
        assert contents(tmp_path / str(workers)) == expected
    assert result["documents"] == 15 * len(PARAGRAPHS) + 1


def test_a_worker_of_a_pool_that_keeps_dying_or_that_fails_is_reported(cluster, tmp_path):
    from ray_jobs import pool  # Ray reads its settings on import, so only once it has them
    from ray_jobs.cluster.resources import Request

    def dies(_):
        (tmp_path / str(os.getpid())).touch()
        os._exit(1)

    def fails(_):
        raise MemoryError("no room")

    for work, cause in ((dies, "killed 3 times"), (fails, "MemoryError: no room")):
        with pytest.raises(UserError, match=cause):
            list(pool.in_order(lambda work=work: work, range(1), Request(1, 1, gpu=False), 30))
    assert len(list(tmp_path.iterdir())) == 3


def test_the_command_names_a_broken_record_skips_it_if_asked_and_reuses_the_store(
    no_ray, tmp_path, tiny_llama
):
    path = jsonl(tmp_path / "a.jsonl", [*PARAGRAPHS[:9], {"url": "only"}, *PARAGRAPHS[9:20]])
    command = ("prepare", "--model", tiny_llama, "--data", path, "--out", tmp_path / "out")
    code, out, err = run_cli(*command)
    assert (code, out) == (2, "") and "a.jsonl, line 10" in err and not (tmp_path / "out").exists()
    result = run_json(*command, "--skip-bad")
    assert (result["documents"], result["skipped"]) == (20, 1)
    assert run_json("inspect", tmp_path / "out")["tokens"] == result["tokens"]
    code, out, err = run_cli(*command, "--skip-bad")
    assert code == 0 and "Reusing" in err and f"{result['tokens']:,} tokens of 20 documents" in out


def test_a_blend_with_held_out_data_is_the_same_after_preparing(
    no_ray, tmp_path, tiny_llama, text_file, tokenizer
):
    ready = write_store(tmp_path / "ready", options(text_file), tokenizer)
    data = ("3", str(jsonl(tmp_path / "a.jsonl", PARAGRAPHS)), "1", str(ready))
    held_out = str(jsonl(tmp_path / "b.jsonl", PARAGRAPHS[:30]))
    config = Config(model=str(tiny_llama), data=data, validation_data=held_out, max_tokens=8000)
    after = stage.Preparation(config, str(tmp_path / "out"), tokenizer).run().apply(config)
    assert describe_store(tmp_path / "out")["sources"][0]["tokens"] == 6000
    direct = open_splits(config, tokenizer, 32)
    folder = options(tmp_path / "out", validation_data=after.validation_data, max_tokens=8000)
    for prepared in (open_splits(after, tokenizer, 32), open_splits(folder, tokenizer, 32)):
        assert prepared.train.batch(0, 50).input_ids.equal(direct.train.batch(0, 50).input_ids)
        assert prepared.test.fingerprint == direct.test.fingerprint


def test_a_finished_blend_stays_until_a_larger_one_is_finished(tmp_path, tokenizer):
    def prepare(*data):
        stage.Preparation(options(*data), str(tmp_path / "out"), tokenizer).run()

    a, b = (jsonl(tmp_path / name, PARAGRAPHS[:5]) for name in ("a.jsonl", "b.jsonl"))
    prepare(1, a, 1, b)
    before = describe_store(tmp_path / "out")
    with pytest.raises(UserError, match="line 2"):
        prepare(1, a, 2, b, 3, jsonl(tmp_path / "c.jsonl", ["fine", {"url": "only"}]))
    with pytest.raises(UserError, match="holds something else"):
        prepare(a)
    assert describe_store(tmp_path / "out") == before
    prepare(1, a, 2, b, 3, jsonl(tmp_path / "c.jsonl", ["fine"]))
    assert [source["weight"] for source in describe_store(tmp_path / "out")["sources"]] == [1, 2, 3]


def test_an_input_is_small_by_its_size_or_by_max_tokens(tmp_path, tokenizer):
    path = jsonl(tmp_path / "a.jsonl", ["many words " * 100] * 20_000)
    for limit, small in ((None, False), (10**9, False), (10**6, True)):
        preparation = stage.Preparation(options(path, max_tokens=limit), str(tmp_path / "out"), tokenizer)
        assert preparation.is_small == small


def test_from_an_object_store_to_an_object_store(s3, ray, tmp_path, tiny_llama, tokenizer, monkeypatch):
    import pyarrow.parquet

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    lines = jsonl(tmp_path / "all.jsonl", PARAGRAPHS[:60]).read_bytes().splitlines(keepends=True)
    (s3 / "text/a.jsonl.zst").write_bytes(pyarrow.compress(b"".join(lines[:30]), "zstd", asbytes=True))
    with (s3 / "text/b.parquet").writing_file() as path:
        pyarrow.parquet.write_table(pyarrow.table({"text": PARAGRAPHS[30:60]}), path)
    command = ("prepare", "--model", tiny_llama, "--data", s3 / "text/[ab].*", "--out", s3 / "tokens")
    assert run_json(*command)["documents"] == 60
    assert "Reusing" in run_cli(*command)[2]
    remote, local = (
        open_samples(options(data), tokenizer, 32) for data in (s3 / "tokens", tmp_path / "all.jsonl")
    )
    assert remote.fingerprint == local.fingerprint


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data", "missing.txt"], "does not exist"),
        (["--data", "empty.txt"], "holds no text"),
        (["--data", "fine.txt", "--out", "."], "already holds something else"),
        (["--data", "fine.txt", "--seq-len", "9999"], "beyond the model's"),
    ],
)
def test_bad_input_is_refused_before_ray_starts(no_ray, tmp_path, tiny_llama, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    (tmp_path / "fine.txt").write_text("Some text.")
    code, _, err = run_cli("prepare", "--model", tiny_llama, "--out", "out", *flags)
    assert code == 2 and message in err
    assert sorted(contents(tmp_path)) == ["empty.txt", "fine.txt"]
