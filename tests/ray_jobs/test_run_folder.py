import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from maskllm.config import Config
from maskllm.errors import UserError
from ray_jobs.run_folder import RunFolder

FIXTURE = Path(__file__).parents[1] / "fixtures" / "run-v1"


@pytest.fixture
def folder(tmp_path):
    return RunFolder(str(shutil.copytree(FIXTURE, tmp_path / "run")))


def test_version_1_goes_on_under_a_release_with_more_options(folder):
    state = folder.state_for(folder.load().settings | {"new_option": 1})
    assert (state.id, state.baseline.perplexity["prior"], state.training.best_step) == (
        "5c1e0a7be2d94f36",
        518,
        2,
    )


@pytest.mark.parametrize(
    ("old", "new", "message"), [('"version": 1', '"version": 2', "version 2"), ('"baseline"', "", "damaged")]
)
def test_a_newer_or_damaged_state_is_refused(folder, old, new, message):
    file = folder.root / "run.json"
    file.write_bytes(file.read_bytes().replace(old.encode(), new.encode()))
    with pytest.raises(UserError, match=message):
        folder.load()


def test_other_settings_start_afresh_only_while_nothing_is_learned(folder):
    stored = folder.load()
    other = stored.settings | {"data": "other", "keep_dense": ["q_proj"]}
    with pytest.raises(UserError, match="the data; --keep-dense was not set, now q_proj"):
        folder.state_for(other)

    folder.save(replace(stored, training=None))
    assert folder.state_for(other).baseline is None

    (folder.checkpoints / "step-1" / "part").write_bytes(b"state")
    with pytest.raises(UserError, match="the data"):
        folder.state_for(other)


@pytest.mark.parametrize(("begun", "resumed"), [("lean", "lean"), ("quick", "quick"), ("paper", "auto")])
def test_a_run_that_began_with_a_former_default_keeps_it(folder, begun, resumed):
    stored = folder.load()
    stored.settings.update(recipe=begun, learning_rate=1e-3)
    folder.save(stored)
    assert folder.as_begun(Config()) == Config(
        recipe=resumed, learning_rate=1e-3 if resumed == begun else None
    )
    assert folder.as_begun(Config(recipe="graded")).recipe == "graded"

    folder.save(replace(stored, training=None))
    assert folder.as_begun(Config()).recipe == "auto"
