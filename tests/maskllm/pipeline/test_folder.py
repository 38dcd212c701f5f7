import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from maskllm.config import Config
from maskllm.errors import UserError
from maskllm.learning.identity import as_begun, identity_of
from maskllm.pipeline.folder import RunFolder

FIXTURE = Path(__file__).parents[2] / "fixtures" / "run-v1"


@pytest.fixture
def folder(tmp_path):
    return RunFolder(str(shutil.copytree(FIXTURE, tmp_path / "run")))


def test_a_setting_that_a_stored_run_lacks_must_be_at_its_default(folder):
    now = (stored := folder.load()).settings
    folder.save(replace(stored, settings={k: v for k, v in now.items() if k not in ("objective", "noise")}))
    with pytest.raises(UserError, match="--objective was causal, now span"):
        folder.state_for(now | {"objective": "span", "noise": 0.3})
    with pytest.raises(UserError, match="the new fingerprint"):
        folder.state_for(now | {"noise": 0.3, "new fingerprint": "1f"})


def test_version_1_goes_on_under_a_release_with_more_options(folder):
    state = folder.state_for(identity_of(Config(), 32, {}) | folder.load().settings)
    assert (state.id, state.baseline.perplexity["prior"], state.training.best_step) == (
        "5c1e0a7be2d94f36",
        518,
        2,
    )


@pytest.mark.parametrize(
    ("old", "new", "message"), [('"version": 1', '"version": 4', "version 4"), ('"baseline"', "", "damaged")]
)
def test_a_newer_or_damaged_state_is_refused(folder, old, new, message):
    file = folder.root / "run.json"
    file.write_bytes(file.read_bytes().replace(old.encode(), new.encode()))
    with pytest.raises(UserError, match=message):
        folder.load()


def test_version_3_completes_the_swap_that_a_kill_cut_off(tmp_path):
    folder = RunFolder(str(shutil.copytree(FIXTURE.with_name("run-v3"), tmp_path / "run")))
    for place in (folder, folder.staged):
        place.mask.write_bytes(place.root.name.encode())
    folder.end_publishing()
    assert folder.mask.read_bytes() == b"unfinished"
    assert (tmp_path / "run/earlier/2-steps/mask.safetensors").read_bytes() == b"run"
    assert (folder.load().finished["steps"], folder.load().publishing) == (4, [])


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
    options = as_begun(Config(), folder.begun_as(2000))
    assert (options.recipe, options.learning_rate) == (resumed, 1e-3 if resumed == begun else None)
    assert as_begun(Config(recipe="graded"), folder.begun_as(2000)).recipe == "graded"

    folder.save(replace(stored, training=None))
    assert as_begun(Config(), folder.begun_as(2000)).recipe == "auto"
    with pytest.raises(UserError, match="lean only resumes a run that began with it"):
        as_begun(Config(recipe="lean"), folder.begun_as(2000))


def test_a_version_1_run_under_auto_has_the_recipe_of_its_checkpoints(folder):
    assert folder.begun_as(2000)["recipe"] == "graded"
    shutil.copytree(FIXTURE.parent / "checkpoints-v1-auto", str(folder.checkpoints))
    assert folder.begun_as(2000)["recipe"] == "quick"


def test_spelling_out_a_default_or_changing_the_layout_is_the_same_run():
    same = Config(recipe="graded", noise=0, pattern=" 2:4", workers=4, dtype="float32", validate_every=7)
    assert identity_of(same, 32, {}) == identity_of(Config(), 32, {})
