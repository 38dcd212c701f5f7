"""Finished work is replaced only by finished work, and the user's own never."""

import json
import os
import shutil

import pytest

import maskllm
from maskllm import UserError
from maskllm.exports import write
from maskllm.io import lease
from maskllm.io.export_manifest import verify_export
from maskllm.io.replacing import replacing
from maskllm.io.storage import Location
from support.cli import run_cli, run_json
from support.masks import make_mask
from support.models import tiny_model


@pytest.fixture(autouse=True)
def quick_lease(monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.2)


@pytest.fixture
def out(request, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return (Location(tmp_path) if request.param == "disk" else request.getfixturevalue("s3")) / tmp_path.name


@pytest.fixture
def command(request, tiny_llama, tmp_path, out):
    """The command line, and the export that it writes."""
    if request.param == "prune":
        return ("prune", "--model", tiny_llama, "--method", "magnitude", "--out", out), out / "model"
    make_mask(tiny_model()).save(mask := tmp_path / "mask.safetensors")
    return ("export", "--model", tiny_llama, "--mask", mask, "--out", out), out


def held(folder):
    return {name: file.read_bytes() for name, file in folder.all_files().items()}


@pytest.mark.parametrize(
    ("command", "out"), [("export", "disk"), ("prune", "disk"), ("prune", "store")], indirect=True
)
def test_an_earlier_result_outlives_a_failure_a_rival_and_the_users_edits(command, out, monkeypatch):
    arguments, export = command
    run_json(*arguments)
    before = held(out)

    def fail(*_):
        raise UserError("made to fail")

    with monkeypatch.context() as broken:
        broken.setattr(write, "save_model", fail)
        assert "made to fail" in run_cli(*arguments)[2] and held(out) == before
    with lease.writing(out):
        assert "Another run is writing" in run_cli(*arguments)[2]
    assert held(out) == before

    for name in ("README.md", "model.safetensors", "notes/mine.txt"):
        original = held(export).get(name)
        (export / name).write_bytes(b"mine")
        edited, (code, _, err) = held(out), run_cli(*arguments)
        assert code == 2 and name.split("/")[0] in err and held(out) == edited
        (export / name).write_bytes(original) if original else (export / "notes").delete()
    run_json(*arguments)
    assert held(out) == before


def put(out, **files):
    with replacing(out, lambda out: [name for name in out.all_files() if name[0] != "."]) as folder:
        for name, text in files.items():
            (folder / name).write_text(text)


@pytest.mark.parametrize("out", ["disk", "store"], indirect=True)
def test_a_replacement_that_was_cut_off_is_finished_by_the_next_writer(out, monkeypatch):
    put(out, a="old", b="old", c="old")
    move = Location.move

    def only_a(self, target):
        if self.name != "a":
            raise KeyboardInterrupt
        move(self, target)

    with monkeypatch.context() as broken, pytest.raises(KeyboardInterrupt):
        broken.setattr(Location, "move", only_a)
        put(out, a="new", b="new")
    with pytest.raises(UserError, match="refused"), replacing(out, lambda _: []):
        raise UserError("refused")
    assert held(out) == {"a": b"new", "b": b"new"}


def test_the_python_api_keeps_an_edited_export_too(tokenizer, tmp_path):
    for _ in range(2):
        maskllm.export(model := tiny_model(), tokenizer, make_mask(model), tmp_path)
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(UserError, match=r"later changes to README\.md"):
        maskllm.export(model, tokenizer, make_mask(model), tmp_path)


def test_an_edit_made_while_the_export_runs_is_kept(tiny_llama, tmp_path, monkeypatch):
    arguments = "prune", "--model", tiny_llama, "--method", "magnitude", "--out", tmp_path
    run_json(*arguments)
    card, save = tmp_path / "model/README.md", write.save_model
    monkeypatch.setattr(write, "save_model", lambda *given: card.write_text("mine") and save(*given))
    assert "README.md" in run_cli(*arguments)[2] and card.read_text() == "mine"


def test_an_export_of_an_earlier_release_is_replaced_unless_it_was_edited(tiny_llama, tmp_path):
    arguments = "prune", "--model", tiny_llama, "--method", "magnitude", "--out", tmp_path
    run_json(*arguments)
    manifest, card = tmp_path / "model/maskllm.json", tmp_path / "model/README.md"
    stored = {k: v for k, v in json.loads(manifest.read_text()).items() if k not in ("sizes", "xxh3")}
    shutil.copytree(tiny_llama, tmp_path / "model/copied")
    stored["files"]["copied"] = None
    manifest.write_text(json.dumps(stored | {"version": 1}))
    written = manifest.stat().st_mtime
    os.utime(card, (written + 5, written + 5))
    assert "later changes to README.md" in run_cli(*arguments)[2]
    os.utime(card, (written - 5, written - 5))
    run_json(*arguments)
    verify_export(tmp_path / "model")
    assert not (tmp_path / "model/copied").exists()


def test_sensitivity_keeps_a_list_that_the_user_has_edited(tiny_llama, text_file, tmp_path):
    small = "--seq-len", 32, "--score-windows", 1, "--method", "magnitude", "--prune-only", "q_proj"
    arguments = "sensitivity", "--model", tiny_llama, "--data", text_file, *small, "--out", tmp_path
    run_json(*arguments)
    first = (listed := tmp_path / "keep-dense.txt").read_text()
    listed.write_text("down_proj\n")
    run_json(*arguments)
    assert listed.read_text() == first
    assert (tmp_path / "earlier/ranking/keep-dense.txt").read_text() == "down_proj\n"
