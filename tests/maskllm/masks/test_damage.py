"""A damaged mask file gives a `UserError` or the very same mask: never another one, or a crash."""

import io
import json
import os
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from maskllm import UserError
from maskllm.masks import Mask, load_mask, mask_file
from maskllm.masks.layer_mask import LayerMask
from maskllm.model.patterns import Pattern
from support.masks import WRITERS, make_mask, same_bits
from support.megatron import save_checkpoint
from support.models import tiny_model

Q = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def small():
    model = tiny_model(hidden_size=8, intermediate_size=8, num_hidden_layers=1)
    return model, make_mask(model)


@pytest.fixture(scope="module", params=[*WRITERS, "megatron"])
def stored(request, small, tmp_path_factory):
    """A mask file, and its bytes."""
    folder = tmp_path_factory.mktemp("stored")
    if request.param == "megatron":
        path = next(save_checkpoint(folder, *small).rglob("*.pt"))
    else:
        path = WRITERS[request.param](small[1], folder / request.param)
    return path, path.read_bytes()


@settings(max_examples=20)
@given(data=st.data())
def test_a_truncated_file_is_refused(small, stored, data):
    path, content = stored
    path.write_bytes(content[: data.draw(st.integers(0, len(content) - 1))])
    with pytest.raises(UserError, match="damaged"):
        load_mask(path, small[0])


@settings(max_examples=100)
@given(data=st.data())
def test_an_altered_file_never_gives_another_mask(small, stored, data):
    path, content = stored
    altered = bytearray(content)
    altered[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    path.write_bytes(altered)
    try:
        found = load_mask(path, small[0])
    except UserError:
        return
    assert same_bits(found, small[1])  # the byte was padding or a date


def test_a_newer_version_is_refused_by_name(small, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(mask_file, "VERSION", 2)
        small[1].save(tmp_path / "mask.safetensors")
    with pytest.raises(UserError, match=r"version 2.*Upgrade"):
        load_mask(tmp_path)


def test_sound_files_with_impossible_content_are_refused(tmp_path):
    odd = Mask(Pattern(2, 4), "test", "tiny", entries={Q: LayerMask.of(torch.zeros(3, 3))})
    odd.save(tmp_path / "odd")
    torch.save({"\ud800.mask": torch.zeros(4, 4)}, tmp_path / "name.pt")
    for path in tmp_path.iterdir():
        with pytest.raises(UserError, match="damaged"):
            load_mask(path)


class Writes:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_pickled_code_is_never_run(small, tmp_path):
    target, masks = tmp_path / "made", {f"{Q}.mask": small[1][Q]}
    torch.save(masks | {"extra": Writes(exec, f"open({str(target)!r}, 'w')")}, tmp_path / "exec.pt")
    assert load_mask(tmp_path / "exec.pt").names == [Q]
    torch.save(masks | {"extra": Writes(os.mkdir, str(target))}, tmp_path / "mkdir.pt")
    with pytest.raises(UserError, match="without running their code"):
        load_mask(tmp_path / "mkdir.pt")
    assert not target.exists()


def write_huge_claims(folder):
    header = json.dumps({"x": {"dtype": "U8", "shape": [2**40], "data_offsets": [0, 2**40]}}).encode()
    (folder / "tensor.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    (folder / "header.safetensors").write_bytes(struct.pack("<Q", 2**40) + header)
    npy = io.BytesIO()
    np.lib.format.write_array_header_1_0(npy, {"descr": "|u1", "fortran_order": False, "shape": (2**40,)})
    with zipfile.ZipFile(folder / "array.npz", "w") as archive:
        archive.writestr(f"{Q}.mask.npy", npy.getvalue() + b"\xc5")
    with zipfile.ZipFile(folder / "member.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(f"{Q}.mask.npy", npy.getvalue())
        archive.filelist[0].file_size = 2**40
    np.savez_compressed(folder / "bomb.npz", **{f"{Q}.mask": np.zeros(80 << 20, np.uint8)})
    torch.save({f"{Q}.mask": torch.zeros(1).expand(2**20, 2**20)}, folder / "view.pt")


CAPPED = """
import pathlib, resource, sys
from maskllm import UserError
from maskllm.masks import load_mask

def peak():
    return next(int(x.split()[1]) for x in open("/proc/self/status") if x.startswith("VmHWM")) << 10

used, before = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize(), peak()
resource.setrlimit(resource.RLIMIT_AS, (used + (512 << 20),) * 2)
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    try:
        load_mask(path)
    except UserError as error:
        print(error)
assert peak() - before < 32 << 20
"""


def test_a_header_that_claims_a_huge_size_allocates_nothing(tmp_path):
    write_huge_claims(tmp_path)
    done = subprocess.run([sys.executable, "-c", CAPPED, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    expected = [
        "says uint8",
        "would unpack",
        "header too large",
        "would unpack",
        "incomplete",
        "claims the shape",
    ]
    for line, cause in zip(done.stdout.splitlines(), expected, strict=True):
        assert cause in line
