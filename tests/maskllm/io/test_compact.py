import pytest
import torch
from safetensors.torch import save_file

from maskllm.errors import UserError
from maskllm.io import compact
from maskllm.io.compact import METADATA, CompactFile, compacted


def bits(tensor):
    return tensor.contiguous().view(torch.uint8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16, torch.uint8], ids=str)
def test_every_bit_of_any_rows_comes_back(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(compact, "CHUNK", 100)  # which cuts rows in two
    monkeypatch.setattr(compact, "FEWEST", 50)
    noise = torch.randint(256, (70, 6 * dtype.itemsize), generator=torch.manual_seed(0), dtype=torch.uint8)
    values = noise.view(dtype)  # with NaNs of many kinds
    values[20:55], values[3, 1::2], values[4, 0] = 0, 0, -0.0
    given = {"a.b": values, "turned": values.T, "line": values.flatten()[:400], "small": values[:2].clone()}
    save_file(compacted(dict(given)), tmp_path / "file", METADATA)
    file = CompactFile(tmp_path / "file")
    assert set(file) == set(given) and "a" not in file and file.get("a") is None
    for name, tensor in given.items():
        assert file[name].dtype == dtype and torch.equal(bits(file[name]), bits(tensor))
    for span in (slice(0, 1), slice(16, 17), slice(17, 50), slice(50, 70), slice(69, 70)):
        assert torch.equal(bits(file.rows("a.b", span)), bits(values[span]))


def test_pruned_weights_take_two_fifths_and_a_newer_file_is_refused(tmp_path):
    weights = torch.randn(1024, 1024, generator=torch.manual_seed(0)).bfloat16()
    weights[:, ::2] = 0
    save_file(compacted({"w": weights}), tmp_path / "file", {"compact": "2"})
    assert (tmp_path / "file").stat().st_size < 0.4 * weights.nbytes
    with pytest.raises(UserError, match="format version 2"):
        CompactFile(tmp_path / "file")
