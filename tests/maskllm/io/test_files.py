from pathlib import Path

import pytest

from maskllm.errors import UserError
from maskllm.io.files import atomic_file, atomic_folder, check_version


def test_a_failed_write_leaves_the_old_content_and_nothing_else(tmp_path):
    (tmp_path / "folder").mkdir()
    for name in ("file", "folder/file"):
        (tmp_path / name).write_text("old")
    with pytest.raises(ZeroDivisionError), atomic_file(tmp_path / "file") as path:
        path.write_text("new")
        raise ZeroDivisionError
    with pytest.raises(ZeroDivisionError), atomic_folder(tmp_path / "folder") as path:
        (path / "file").write_text("new")
        raise ZeroDivisionError
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["old", "old"]
    assert len(list(tmp_path.iterdir())) == 2


def test_a_written_file_has_the_usual_permissions(tmp_path):
    (tmp_path / "usual").touch()
    with atomic_file(tmp_path / "file") as path:
        path.touch(mode=0o600)
    assert (tmp_path / "file").stat().st_mode == (tmp_path / "usual").stat().st_mode


@pytest.mark.parametrize("found", [None, "", "one", 0, -1, 1.5, "²", "9" * 5000])
def test_a_version_that_is_none_is_refused(found):
    with pytest.raises(UserError, match="no valid format version"):
        check_version("The mask", found, 1)


@pytest.mark.parametrize("writing", [atomic_file, atomic_folder])
def test_a_full_disk_is_named_whichever_library_meets_it(tmp_path, tokenizer, writing):
    for write in (
        lambda: Path("/dev/full").write_text("a"),
        lambda: tokenizer.backend_tokenizer.save("/dev/full"),
    ):
        with (
            pytest.raises(UserError, match=f"{tmp_path / 'out'}: its disk is full"),
            writing(tmp_path / "out"),
        ):
            write()
    assert not list(tmp_path.iterdir())
