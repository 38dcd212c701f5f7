import pytest

from maskllm.errors import UserError
from maskllm.files import atomic_file, atomic_folder, check_version, require_output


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


def test_only_a_missing_empty_or_marked_folder_is_written_to(tmp_path):
    require_output(tmp_path / "new" / "deep", "marker")
    require_output(tmp_path, "marker")
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(UserError, match=r"already holds something else \(thesis\.tex\)"):
        require_output(tmp_path, "marker")
    with pytest.raises(UserError, match="is a file"):
        require_output(tmp_path / "thesis.tex" / "out", "marker")
    (tmp_path / "marker").touch()
    require_output(tmp_path, "marker")


@pytest.mark.parametrize("found", [None, "", "one", 0, -1, 1.5, "²", "9" * 5000])
def test_a_version_that_is_none_is_refused(found):
    with pytest.raises(UserError, match="no valid format version"):
        check_version("The mask", found, 1)
