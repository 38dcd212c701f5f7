import pickle
import secrets
import subprocess
import sys
from pathlib import Path

import pytest

from maskllm.errors import UserError
from maskllm.io.storage import Location, is_url


@pytest.fixture(params=["folder", "s3"])
def root(request, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    if request.param == "folder":
        return Location(tmp_path / "root")
    return request.getfixturevalue("s3") / secrets.token_hex(4)


def test_a_file_is_written_read_listed_and_deleted(root):
    file = root / "deep" / "naïve name.gz"  # Arrow would compress by this suffix if it were let
    assert not root.exists() and root.children() == []
    file.write_bytes(b"0123456789")

    assert root.children() == [root / "deep"] and (root / "deep").children() == [file]
    assert root.is_folder() and not file.is_folder()
    assert (file.size(), root.size(), file.name) == (10, 10, "naïve name.gz")
    assert pickle.loads(pickle.dumps(file)).read_bytes() == file.fetch().read_bytes() == b"0123456789"
    with file.open() as stream:
        stream.seek(7)
        assert stream.read() == b"789"

    root.delete()
    root.delete()
    assert not file.exists()
    with pytest.raises(FileNotFoundError):
        file.read_bytes()


@pytest.mark.parametrize("largest_copy", [1 << 30, 0])
def test_a_file_or_folder_is_moved(root, monkeypatch, largest_copy):
    monkeypatch.setattr("maskllm.io.storage._LARGEST_COPY", largest_copy)
    for name in ("model/a.json", "model/sub/b", "model2", "mask"):
        (root / name).write_bytes(name.encode())
    for name in ("model", "mask"):
        (root / name).move(root / "kept" / "1" / name)
    assert [child.name for child in root.children()] == ["kept", "model2"]
    for name in ("model/a.json", "model/sub/b", "mask"):
        assert (root / "kept" / "1" / name).read_bytes() == name.encode()


def test_a_folder_is_replaced_whole_and_its_cached_copy_follows(root):
    for names in (["a", "sub/b"], ["c"]):
        with root.writing_folder() as folder:
            for name in names:
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_text(name)
        copy = root.fetch()
        found = {str(path.relative_to(copy)): path.read_text() for path in copy.rglob("*") if path.is_file()}
        assert found == {name: name for name in names}


def test_only_a_missing_empty_or_marked_folder_is_written_to(root):
    (root / "deep").require_output("marker")
    (root / "thesis.tex").write_bytes(b"x")
    with pytest.raises(UserError, match=r"already holds something else \(thesis\.tex\)"):
        root.require_output("marker")
    with pytest.raises(UserError, match="is a file"):
        (root / "thesis.tex").require_output("marker")
    (root / "marker").write_bytes(b"x")
    root.require_output("another", "marker")


def test_a_failed_write_leaves_what_was_there(root):
    (root / "file").write_bytes(b"old")
    with pytest.raises(ZeroDivisionError), (root / "file").writing_file() as path:
        path.write_bytes(b"new")
        raise ZeroDivisionError
    with pytest.raises(ZeroDivisionError), root.writing_folder() as folder:
        (folder / "other").write_bytes(b"new")
        raise ZeroDivisionError
    assert [(child.name, child.read_bytes()) for child in root.children()] == [("file", b"old")]


def test_a_folder_that_a_store_still_shows_can_be_deleted_again(s3, monkeypatch):
    monkeypatch.setattr(Location, "is_folder", lambda _: True)  # as SeaweedFS says for a while
    (gone := s3 / "never" / "written").delete()
    assert not gone.exists()


def test_a_folder_in_a_store_outlives_a_failed_upload(s3, monkeypatch):
    root, upload = s3 / secrets.token_hex(4), Location._upload

    def write(*names):
        with (root / "model").writing_folder() as folder:
            for name in names:
                (folder / name).write_text(name)

    def fail_at_c(self, file):
        if self.name == "c":
            raise ConnectionError
        upload(self, file)

    write("a")
    with monkeypatch.context() as broken, pytest.raises(ConnectionError):
        broken.setattr(Location, "_upload", fail_at_c)
        write("b", "c")
    assert list((root / "model").all_files()) == ["a"]
    write("d")
    assert list(root.all_files()) == ["model/d"]


def fetched_by_a_process_that_ends(*places):
    script = "import sys; from maskllm.io.storage import Location as L\n"
    script += "for place in sys.argv[1:]: print(L(place).fetch())"
    command = [sys.executable, "-c", script, *map(str, places)]
    return [Path(line) for line in subprocess.check_output(command, text=True).splitlines()]


def test_the_cache_drops_old_copies_unless_a_process_uses_them(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    places = [s3 / name for name in ("gone", "changed", "kept", "gone-in-use", "changed-in-use")]
    for place in places:
        place.write_bytes(b"x")
    gone, changed, kept = fetched_by_a_process_that_ends(*places[:3])
    in_use = [place.fetch() for place in places[3:]]
    for suffix in ("", "-in-use"):
        (s3 / f"gone{suffix}").delete()
        (s3 / f"changed{suffix}").write_bytes(b"new")
    fresh = fetched_by_a_process_that_ends(s3 / "changed", s3 / "changed-in-use")
    assert kept.exists() and not gone.exists() and not changed.exists()
    kept.unlink()
    assert places[2].fetch().read_bytes() == b"x"
    assert [path.read_bytes() for path in (*in_use, *fresh)] == [b"x", b"x", b"new", b"new"]


def test_a_writers_working_files_are_not_fetched(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (s3 / "export/config.json").write_bytes(b"{}")
    copy = (s3 / "export").fetch()
    for name in (".writer.json", ".maskllm-next/config.json"):
        (s3 / "export" / name).write_bytes(b"{}")
    assert (s3 / "export").fetch() == copy


def test_a_missing_object_is_named(s3):
    with pytest.raises(UserError, match="my-bucket/absent does not exist"):
        (s3 / "absent").fetch()


@pytest.mark.parametrize(
    ("url", "message"),
    [("ftp://host/file", "not supported"), ("s3://", "BUCKET"), ("s3://key:hunter2@bucket/x", "environment")],
)
def test_urls_that_cannot_be_used_are_refused_without_showing_a_secret(url, message):
    assert is_url(url)
    with pytest.raises(UserError, match=message) as refusal:
        Location(url)
    assert "hunter2" not in str(refusal.value)
