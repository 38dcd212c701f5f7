"""A copy of generated or selected text is checked against its record, however it is named."""

import shutil
from pathlib import Path

import pytest

from maskllm.data import check_sources
from maskllm.errors import UserError
from maskllm.io.generated import Generated
from maskllm.io.storage import Location
from support.data import options

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.mark.parametrize("naming", ["", "/..", "/*", "/*.jsonl", "/{}"])
@pytest.mark.parametrize("fixture", ["generated-v1", "index-v1/selected", "selection-v2"])
def test_a_file_that_lost_whole_lines_is_refused(tmp_path, fixture, naming):
    (file,) = shutil.copytree(FIXTURES / fixture, tmp_path / "copy").glob("*.jsonl")
    data = options(f"{file.parent}{naming.format(file.name)}")
    assert check_sources(data)
    file.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[:-1]))
    with pytest.raises(UserError, match=f"{file.name} .*was changed"):
        check_sources(data)


@pytest.mark.parametrize("fixture", ["generated-v2", "selection-v2"])
def test_a_file_of_the_same_size_and_other_text_is_refused(tmp_path, fixture):
    (file,) = shutil.copytree(FIXTURES / fixture, tmp_path / "copy").glob("*.jsonl")
    assert check_sources(options(file.parent))
    file.write_bytes(file.read_bytes().replace(b"e", b"a", 1))
    with pytest.raises(UserError, match=f"{file.name} .*was changed"):
        check_sources(options(file.parent))


def test_a_missing_part_is_refused(tmp_path):
    for name in ("part-00000.jsonl", "part-00002.jsonl"):
        (tmp_path / name).write_text('"a"\n')
    Generated({}, 1, [[1, 1, 4]] * 3).save(Location(tmp_path))
    for data in (tmp_path, tmp_path / "part-*.jsonl"):
        with pytest.raises(UserError, match=r"part-00001.jsonl is missing"):
            check_sources(options(data))
    (tmp_path / ".generated.json").write_text('{"version": 99}')
    with pytest.raises(UserError, match="version 99"):
        check_sources(options(tmp_path))
