import hashlib
import json
import os
import shutil
import tracemalloc
from collections import namedtuple
from pathlib import Path

import pytest

from maskllm.data import describe_store, is_store, manifest, open_samples, open_splits, sources_fingerprint
from maskllm.data.tokens import chunks, writer
from maskllm.data.tokens.store import Store
from maskllm.errors import UserError
from maskllm.io.digest import digest
from support.data import CHATML, contents, everything, jsonl, options, store_writer, write_store
from support.models import english, tiny_tokenizer

FIXTURES = Path(__file__).parents[2] / "fixtures" / "tokens-v1"
PARAGRAPHS = [paragraph for paragraph in english().split("\n\n") if paragraph.strip()][:120]


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK", 1000)
    monkeypatch.setattr(writer, "SHARD_TOKENS", 1200)


@pytest.fixture
def text(tmp_path):
    for index in range(3):
        jsonl(tmp_path / "text" / f"{index}.jsonl", PARAGRAPHS[40 * index : 40 * index + 40])
    return tmp_path / "text"


@pytest.fixture
def store(tmp_path, text, tokenizer):
    return write_store(tmp_path / "store", options(text), tokenizer)


def test_a_store_holds_what_the_tokenizer_gives(store, text, tokenizer):
    expected = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(PARAGRAPHS).input_ids]
    corpus, about = Store(str(store)).corpus(), describe_store(store)
    found = [corpus.tokens[corpus.start_of(n) : corpus.start_of(n + 1)].tolist() for n in range(120)]
    assert found == expected
    assert (about["documents"], about["tokens"]) == (120, sum(map(len, expected))) and about["shards"] > 3
    stored, direct = (open_samples(options(data), tokenizer, 64) for data in (store, text))
    assert stored.fingerprint == direct.fingerprint
    assert everything(stored).input_ids.equal(everything(direct).input_ids)
    assert is_store(store) and not is_store(text)


def stop_after(count, out, settings, tokenizer):
    def interrupted(source):
        for _ in range(count):
            yield next(source)
        raise KeyboardInterrupt

    stopped = store_writer(out, settings, tokenizer)
    with pytest.raises(KeyboardInterrupt):
        stopped.write(interrupted(writer.in_place(stopped)))


@pytest.mark.parametrize("count", [4, 9, 14])
def test_a_stopped_store_goes_on_to_the_same_bytes(tmp_path, store, text, tokenizer, count):
    out = tmp_path / "again"
    stop_after(count, out, options(text), tokenizer)
    with pytest.raises(UserError, match="unfinished"):
        describe_store(out)
    kept = (out / "00000.tokens").stat().st_ino
    assert contents(write_store(out, options(text), tokenizer)) == contents(store)
    assert (out / "00000.tokens").stat().st_ino == kept


def test_a_stopped_store_starts_again_if_the_text_it_read_has_changed(tmp_path, text, tokenizer):
    stop_after(14, tmp_path / "again", options(text), tokenizer)
    for index in range(3):
        jsonl(text / f"{index}.jsonl", ["shorter now"])
    again, fresh = (write_store(tmp_path / name, options(text), tokenizer) for name in ("again", "fresh"))
    assert contents(again) == contents(fresh)


@pytest.mark.parametrize("how", ["replaced", "overwritten"])
def test_a_file_that_changes_while_it_is_read_leaves_no_store(tmp_path, text, tokenizer, how):
    def changing(source):
        yield next(source)
        path, status = text / "0.jsonl", (text / "0.jsonl").stat()
        new = path if how == "overwritten" else tmp_path / "new"
        new.write_bytes(path.read_bytes().replace(b"the", b"The"))
        os.utime(new.replace(path), ns=(status.st_atime_ns, status.st_mtime_ns))
        yield from source

    out = store_writer(tmp_path / "out", options(text), tokenizer)
    with pytest.raises(UserError, match=r"0.jsonl changed while it was read"):
        out.write(changing(writer.in_place(out)))
    assert not is_store(tmp_path / "out")


def under_first_rules(store, number=""):
    """Those rules knew a local file by its hash alone."""
    (location,) = map(manifest.Location, store.glob("*.json"))
    stored = manifest.load(location)
    stored.origin.settings = number + stored.origin.settings.rpartition(":")[2]
    stored.origin.parts_digest, data = "", Path(stored.origin.data)
    for file in (sorted(data.iterdir()) if data.is_dir() else [data])[: stored.origin.parts]:
        content = hashlib.sha256(file.read_bytes()).hexdigest()
        stored.origin.parts_digest = digest(stored.origin.parts_digest, content)
    stored.save(location)
    return store


def test_text_that_was_stopped_under_the_first_rules_resumes(tmp_path, store, text, tokenizer):
    stop_after(9, tmp_path / "again", options(text), tokenizer)
    kept = (under_first_rules(tmp_path / "again") / "00000.tokens").stat().st_mtime_ns
    assert contents(write_store(tmp_path / "again", options(text), tokenizer)) == contents(
        under_first_rules(store)
    )
    assert (tmp_path / "again" / "00000.tokens").stat().st_mtime_ns == kept


@pytest.mark.parametrize("number", ["", "2:"])
def test_examples_of_earlier_rules_are_never_mixed_with_others(tmp_path, tokenizer, caplog, number):
    pairs = options(jsonl(tmp_path / "a.jsonl", [{"prompt": "Say:", "target": p} for p in PARAGRAPHS]))
    fresh = write_store(tmp_path / "fresh", pairs, tokenizer)
    stop_after(9, tmp_path / "again", pairs, tokenizer)
    assert contents(write_store(under_first_rules(tmp_path / "again", number), pairs, tokenizer)) == contents(
        fresh
    )
    assert "starts again" in caplog.text and "used as it is" not in caplog.text
    assert (
        store_writer(under_first_rules(fresh, number), pairs, tokenizer).finished
        and "used as it is" in caplog.text
    )


def test_a_stored_run_keeps_the_held_out_windows_of_its_blend(tmp_path, store, tokenizer):
    small = write_store(tmp_path / "small", options(jsonl(tmp_path / "a.jsonl", ["a b c " * 40])), tokenizer)
    now = open_splits(options(1, store, 1, small), tokenizer, 8).validation
    then = open_splits(
        options(1, under_first_rules(store), 1, under_first_rules(small)), tokenizer, 8
    ).validation
    assert len(then) == 2 < len(now) and then.fingerprint != now.fingerprint
    assert now.source(0) == str(tmp_path / "text") and now.source(1) == str(tmp_path / "a.jsonl")


def test_a_finished_store_is_reused_for_the_same_text_only(tmp_path, store, text, tokenizer):
    moved = shutil.copytree(text, tmp_path / "moved", copy_function=shutil.copy)
    assert store_writer(store, options(moved), tokenizer).finished
    assert sources_fingerprint(options(moved)) == sources_fingerprint(options(text))
    with pytest.raises(UserError, match="without --max-tokens"):
        store_writer(store, options(text, max_tokens=10), tokenizer)
    (moved / "1.jsonl").write_text((text / "1.jsonl").read_text().replace("the", "The", 1))
    assert sources_fingerprint(options(moved)) != sources_fingerprint(options(text))
    renamed = shutil.copytree(text, tmp_path / "renamed")
    (renamed / "2.jsonl").rename(renamed / "2.md")
    jsonl(text / "3.jsonl", ["one more"])
    for changed in (moved, text, renamed):
        with pytest.raises(UserError, match="from other text"):
            store_writer(store, options(changed), tokenizer)


def test_max_tokens_is_exact_and_reads_no_further(tmp_path, store, text, tokenizer):
    (text / "2.jsonl").write_text("broken")
    cut = Store(str(write_store(tmp_path / "cut", options(text, max_tokens=1501), tokenizer))).corpus()
    assert cut.tokens[:].tolist() == Store(str(store)).corpus().tokens[:1501].tolist()
    assert cut.ends[:][-1] == 1501
    assert len(open_samples(options(store, max_tokens=1501), tokenizer, 100)) == 15


def test_a_broken_record_leaves_nothing_and_can_be_skipped(tmp_path, tokenizer):
    (tmp_path / "a.jsonl").write_text('{"text": "one"}\n{"text"\n{"text": "two"}\n')
    with pytest.raises(UserError, match=r"a.jsonl, line 2"):
        write_store(tmp_path / "out", options(tmp_path / "a.jsonl"), tokenizer)
    assert not (tmp_path / "out").exists()
    about = describe_store(
        write_store(tmp_path / "out", options(tmp_path / "a.jsonl", skip_bad=True), tokenizer)
    )
    assert (about["documents"], about["skipped"]) == (2, 1)


def test_text_and_examples_do_not_share_a_store(tmp_path, tokenizer):
    path = jsonl(tmp_path / "a.jsonl", ["text", {"prompt": "a", "completion": "b"}])
    with pytest.raises(UserError, match=r"line 2: .*two sources with weights"):
        write_store(tmp_path / "out", options(path, skip_bad=True), tokenizer)


def test_an_output_that_holds_something_else_or_has_no_room(tmp_path, text, tokenizer, monkeypatch):
    with pytest.raises(UserError, match="already holds something else"):
        store_writer(text, options(text), tokenizer)
    with pytest.raises(UserError, match="is a file"):
        store_writer(text / "0.jsonl", options(text), tokenizer)
    with pytest.raises(UserError, match="is a file"):
        store_writer(text / "0.jsonl" / "below", options(text), tokenizer)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(100))
    with pytest.raises(UserError, match="MB free"):
        store_writer(tmp_path / "out", options(text), tokenizer)


def test_another_tokenizer_is_refused_and_a_saved_copy_is_not(tmp_path, store, text, tokenizer):
    tokenizer.save_pretrained(tmp_path / "copy")
    assert len(open_samples(options(store), type(tokenizer).from_pretrained(tmp_path / "copy"), 64))
    other = tiny_tokenizer()
    other.add_tokens(["harbour"])
    with pytest.raises(UserError, match="another tokenizer"):
        open_samples(options(store), other, 64)
    with pytest.raises(UserError, match="another tokenizer"):
        store_writer(store, options(text), other)


def test_another_chat_template_is_refused(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = CHATML
    chats = jsonl(tmp_path / "a.jsonl", [{"instruction": "Q", "output": "A"}])
    store = write_store(tmp_path / "out", options(chats), tokenizer)
    assert len(open_samples(options(store), tokenizer, 64)) == 1
    tokenizer.chat_template = CHATML.replace("\n", " ")
    with pytest.raises(UserError, match="another chat template"):
        open_samples(options(store), tokenizer, 64)


def test_every_truncation_and_every_changed_byte_is_noticed(tmp_path):
    store = shutil.copytree(FIXTURES / "0", tmp_path / "store")
    for path in list(store.iterdir()):
        whole = path.read_bytes()
        for place in range(len(whole.rstrip())):
            for changed in (whole[:place], whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]):
                path.write_bytes(changed)
                with pytest.raises(UserError):
                    describe_store(store)
        path.write_bytes(whole)


def test_a_damaged_shard_is_never_served(store, tokenizer):
    path = store / "00002.tokens"
    path.write_bytes(path.read_bytes()[:-2] + b"\x07\x00")
    with pytest.raises(UserError, match=r"checksum of 00002.tokens"):
        everything(open_samples(options(store), tokenizer, 64))
    path.unlink()
    with pytest.raises(UserError, match=r"00002.tokens is missing"):
        open_samples(options(store), tokenizer, 64)


def test_a_huge_claim_allocates_nothing(store):
    location = manifest.Location(store / "store.json")
    claim = manifest.load(location)
    claim.shards[0] = manifest.StoredShard(2**60, 2**62, "")
    claim.save(location)
    tracemalloc.start()
    with pytest.raises(UserError, match="bytes, not"):
        describe_store(store)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def test_version_1_stays_readable_and_a_newer_one_is_refused(tmp_path):
    about = describe_store(FIXTURES)
    assert [(s["weight"], s["content"], s["documents"]) for s in about["sources"]] == [
        (3, "text", 2),
        (1, "examples", 1),
    ]
    assert Store(str(FIXTURES / "0")).corpus().tokens[:].tolist() == [67, 2, 68, 69, 2]
    assert Store(str(FIXTURES / "1")).corpus().tokens[:].tolist() == [~67, 68, 2]
    assert sources_fingerprint(options(FIXTURES)) == "f840abf332176eb6"  # as run folders hold it
    for name in ("0/store.json", "blend.json"):
        copy = shutil.copytree(FIXTURES, tmp_path / name.replace("/", "-"))
        (copy / name).write_text(json.dumps(json.loads((copy / name).read_text()) | {"version": 2}))
        with pytest.raises(UserError, match="version 2"):
            describe_store(copy)
