"""Finished work is replaced only by finished work, wherever a command stops."""

import itertools
import json
import shutil
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import maskllm
from maskllm.generation.part_writer import PartWriter
from maskllm.io.storage import Location
from maskllm.learning.trainer import Trainer
from maskllm.pipeline.folder import RunFolder
from support.models import english

TINY = {"seq_len": 16, "batch_size": 2, "prior": "magnitude", "calibration_samples": 2, "eval_windows": 2}
TINY |= {"checkpoint_every": 1, "device": "cpu"}
# A run changes its folder through these alone.
WRITES = ("writing_file", "writing_folder", "delete", "move")


class Killed(BaseException):
    pass


@contextmanager
def killed_at(number, owner=Location, methods=WRITES):
    """The call of that number fails, and all after it, so that the run cannot tidy up."""
    calls = itertools.count()

    def dying(real):
        def method(self, *arguments):
            is_lease = isinstance(self, Location) and self.name == ".writer.json"
            if not is_lease and next(calls) >= number:
                raise Killed
            return real(self, *arguments)

        return method

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        for name in methods:
            patch.setattr(owner, name, dying(getattr(owner, name)))
        yield


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def edited(run):
    """Add the user's own work to each export, and return what they then hold."""
    for export in (run / "model", run / "packed"):
        (export / "notes.txt").write_text(f"Tried on {len(list(run.glob('earlier/*')))} days.")
        (export / "README.md").write_text("My own card.")
    return [contents(run / "model"), contents(run / "packed")]


@pytest.fixture(scope="module")
def finished(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    (folder / "text.txt").write_text(english()[:3000])
    options = TINY | {"model": tiny_llama, "data": folder / "text.txt", "format": "packed"}
    maskllm.run(**options, steps=2, out=folder / "run")
    return folder / "run", options


COMMANDS = st.one_of(
    st.tuples(st.just("again"), st.none()),
    st.tuples(st.just("refused"), st.sampled_from([{"seed": 1}, {"steps": 1}, {"pattern": "1:4"}])),
    st.tuples(st.just("extend"), st.none() | st.integers(0, 32)),
    st.tuples(st.just("mistyped"), st.integers(0, 8)),
)


@settings(max_examples=4)
@given(st.lists(COMMANDS, min_size=2, max_size=4))
@example([("mistyped", 8), ("again", None), ("refused", {"seed": 1}), ("extend", 20), ("extend", None)])
def test_the_last_finished_export_is_whole_after_any_commands(finished, commands):
    source, options = finished
    with tempfile.TemporaryDirectory() as scratch:
        run = shutil.copytree(source, Path(scratch, "run"))
        options, steps, exports = options | {"out": run}, 2, edited(run)
        for kind, detail in commands:
            done = max(int(step.name[5:]) for step in run.glob("checkpoints/step-*"))
            if kind == "again":
                assert maskllm.run(**options, steps=steps).steps == steps
            elif kind == "refused":
                with pytest.raises(maskllm.UserError):
                    maskllm.run(**options | {"steps": done + 1} | detail)
            else:
                with killed_at(10**9 if detail is None else detail):
                    maskllm.run(**options, steps=done + 1 if kind == "extend" else 10**6)
            RunFolder(str(run)).end_publishing()  # as the next command does first
            if (now := json.loads((run / "report.json").read_text())["steps"]) != steps:
                assert (kind, now) == ("extend", done + 1)
                exports, steps = exports + edited(run), now
            assert [contents(run / "model"), contents(run / "packed")] == exports[-2:]
            kept = [contents(export) for export in run.glob("earlier/*/*") if export.is_dir()]
            assert all(export in kept for export in exports[:-2])


@pytest.mark.parametrize("place", ["disk", "store"])
def test_a_kill_at_any_point_of_the_swap_loses_nothing(finished, tmp_path, request, place):
    run = shutil.copytree(finished[0], tmp_path / "source")
    shutil.copytree(finished[0], run / "unfinished", ignore=shutil.ignore_patterns("checkpoints", "tokens"))
    new, old = [contents(run / "model"), contents(run / "packed")], edited(run)
    root = Location(tmp_path) if place == "disk" else request.getfixturevalue("s3")
    for number in range(1, 17) if place == "disk" else (5, 14):  # in a store, between a copy and its delete
        folder = RunFolder(str(root / f"run-{number}"))
        with folder.root.writing_folder() as path:
            shutil.copytree(run, path, dirs_exist_ok=True)
        with killed_at(number):
            folder.publish(["packed", False], whole=True)
        folder.end_publishing()
        for place, expected in ((folder.root, new), (folder.root / "earlier" / "2-steps", old)):
            assert [contents((place / name).fetch()) for name in ("model", "packed")] == expected
        assert folder.is_whole() and not folder.staged.root.exists()


def test_a_mistyped_extension_is_put_right_and_its_text_is_not_written(tiny_llama, tmp_path):
    options = TINY | {"model": tiny_llama, "out": tmp_path}
    first = maskllm.run(**options, steps=2)
    with killed_at(0, PartWriter, ["__call__"]):
        maskllm.run(**options, steps=10**6)
    with killed_at(2, Trainer, ["step"]):
        maskllm.run(**options, steps=40)
    assert maskllm.run(**options, steps=2) == first
    with pytest.raises(maskllm.UserError, match=r"has learned 4 steps.*Give more than 4"):
        maskllm.run(**options, steps=3)
    assert maskllm.run(**options, steps=6).history[-1]["step"] == 6
    assert sum(json.loads((tmp_path / "run.json").read_text())["generated"]) < 2 * 40 * 2 * 16
    assert maskllm.RunReport.load(tmp_path / "earlier/2-steps") == first


@pytest.mark.parametrize("trained", [False, True])
def test_another_margin_judges_again_and_learns_nothing(finished, tmp_path, monkeypatch, trained):
    options = finished[1] | {"out": tmp_path, "steps": 2, "update_weights": trained, "format": "hf"}
    first = maskllm.run(**options)
    shutil.rmtree(tmp_path / "checkpoints")
    monkeypatch.setattr(Trainer, "step", None)
    again = maskllm.run(**options, margin=5)
    assert "--margin 5" in again.command and again.perplexity == first.perplexity
    now, before = (tmp_path / place / "model/model.safetensors" for place in (".", "earlier/2-steps"))
    assert now.read_bytes() == before.read_bytes()
    assert maskllm.run(**options, margin=5) == again and len(list(tmp_path.glob("earlier/*"))) == 1


def test_text_that_was_written_for_other_settings_is_kept(tiny_llama, tmp_path):
    options = TINY | {"model": tiny_llama, "out": tmp_path, "steps": 2}
    for seed in (0, 1):
        written = contents(tmp_path / "generated")
        with killed_at(0, Trainer, ["step"]):
            maskllm.run(**options, seed=seed)
    assert (
        contents(tmp_path / "earlier/other-settings/generated") == written != contents(tmp_path / "generated")
    )


@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n\r\n")])
@pytest.mark.parametrize("labelled", [False, True])
def test_the_users_labels_stay_in_the_prompts_to_label(finished, tmp_path, start, end, labelled):
    def write(folder, name, records):
        text = start + "".join(json.dumps(record) + end for record in records)
        (folder / f"{name}.private.jsonl").write_bytes(text.encode())

    run = shutil.copytree(finished[0], tmp_path / "run")
    asked = [{"prompt": "a"}, {"messages": [{"role": "user", "content": "b"}]}, {"prompt": "c"}]
    answer = {"role": "assistant", "content": "é"}
    theirs = [asked[0] | {"completion": "x"}, {"messages": [*asked[1]["messages"], answer]}]
    write(run, "held-out", asked)
    write(run, "to-label", theirs if labelled else asked[:2])
    (run / "unfinished").mkdir()
    write(run / "unfinished", "to-label", asked[1:])
    RunFolder(str(run)).publish([], whole=True)
    found = (run / "to-label.private.jsonl").read_text("utf-8-sig").split(end[-1])
    assert [json.loads(line) for line in found if line] == ([*theirs, asked[2]] if labelled else asked[1:])
    assert (run / "held-out.private.jsonl").exists() == labelled
