import copy
import logging
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from maskllm.config.learn import LearnOptions
from maskllm.errors import UserError
from maskllm.evaluation.in_memory import perplexity
from maskllm.io.storage import Location
from maskllm.learning import Interrupted, as_begun, learn, stored_identity
from maskllm.learning.trainer import Trainer
from maskllm.masks import difference
from maskllm.masks.load import apply_with_weights
from support.learning import english_splits, fixture_run, magnitude_prior, state_of, stop_after, trained_model
from support.recipes import FORMER

FIXTURES = Path(__file__).parents[2] / "fixtures"
LENGTH = {"steps": 8, "checkpoint_every": 2, "validate_every": 4}
SHORT = LearnOptions(**FORMER["lean"], **LENGTH)  # with noise, which a resumed run must draw again


@pytest.fixture(scope="module")
def model():
    return trained_model()


@pytest.fixture(scope="module")
def splits():
    return english_splits()


def masked_loss(model, learned, splits):
    model = copy.deepcopy(model)
    apply_with_weights(model, learned.mask, learned.weights)
    return perplexity(model, splits.validation).loss


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_learning_improves_a_poor_prior_and_leaves_the_model_alone(model, splits, dtype):
    before, prior = copy.deepcopy(model.state_dict()), magnitude_prior(model, smallest=True)
    events = []
    learned = learn(model, splits, prior, LearnOptions(steps=50, dtype=dtype), observe=events.append)

    assert learned.recipe == "graded"
    assert learned.best_loss < learned.history[0].validation_loss - 0.3
    assert masked_loss(model, learned, splits) == pytest.approx(learned.best_loss, abs=0.02)
    moved = difference(prior.mask, learned.mask)
    assert min(moved.values()) > 0
    assert min(moved.values()) <= events[-1].changed <= max(moved.values())
    assert [event.step for event in events] == list(range(51))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not any(p.requires_grad or p.grad is not None for p in model.parameters())
    assert not any("forward" in vars(module) for module in model.modules())


def test_trained_weights_beat_frozen_ones_and_stay_sparse(model, splits):
    prior, options = magnitude_prior(model, smallest=True), LearnOptions(steps=10)
    frozen = learn(model, splits, prior, options)
    trained = learn(model, splits, prior, replace(options, update_weights=True))

    assert trained.history[-1].loss < frozen.history[-1].loss  # nearer to the dense model, on the same batch
    assert masked_loss(model, trained, splits) == pytest.approx(trained.best_loss, abs=1e-4)
    with pytest.raises(UserError, match="does not stand alone"):
        trained.mask.apply(copy.deepcopy(model))


def test_a_run_that_only_harms_returns_the_prior(model, splits):
    prior = magnitude_prior(model)
    learned = learn(model, splits, prior, replace(SHORT, prior_strength=0, learning_rate=1e-12, state="full"))
    assert (learned.best_step, learned.mask.fingerprint()) == (0, prior.mask.fingerprint())
    assert "changed no group" in learned.notes[0]
    assert "the result is the prior" in learned.notes[-1]


def test_a_mask_that_stays_soft_is_reported(model, splits):
    soft = learn(model, splits, magnitude_prior(model), replace(SHORT, steps=2, scale=(1e-9, 1e-9)))
    assert soft.history[-1].hardness == pytest.approx(1 / 6, rel=1e-3)
    assert soft.history[0].logit_spread == pytest.approx((0.01**2 + 0.03**2 / 3) ** 0.5, rel=0.05)
    assert any("never hardened" in note for note in soft.notes)
    assert not any(
        "never hardened" in note for note in learn(model, splits, magnitude_prior(model), SHORT).notes
    )


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"recipe": "graded"},
        {"recipe": "paper", "micro_batch": 2},
        {"recipe": "graded", "update_weights": True},
        {"recipe": "fixed", "update_weights": True},
        {"recipe": "paper", "micro_batch": 2, "update_weights": True, "format": "packed-int4"},
    ],
)
def test_a_resumed_run_ends_with_the_very_same_state(model, splits, tmp_path, changes):
    options = LearnOptions(**LENGTH, **changes) if "recipe" in changes else replace(SHORT, **changes)
    prior = magnitude_prior(model, smallest=True)
    straight = learn(model, splits, prior, options, checkpoints=Location(tmp_path / "a"))
    with pytest.raises(Interrupted):
        learn(model, splits, prior, options, checkpoints=Location(tmp_path / "b"), should_stop=stop_after(5))
    events = []
    resumed = learn(
        model, splits, prior, options, checkpoints=Location(tmp_path / "b"), observe=events.append
    )

    assert [event.step for event in events] == [6, 7, 8]
    assert resumed.mask.fingerprint() == straight.mask.fingerprint()
    assert (resumed.mask.fingerprint() == prior.mask.fingerprint()) == (options.recipe == "fixed")
    assert [event.loss for event in resumed.history] == [event.loss for event in straight.history]
    torch.testing.assert_close(state_of(tmp_path / "b", 8), state_of(tmp_path / "a", 8), rtol=0, atol=0)
    kept = ["step-00000006"] * (not options.update_weights) + ["step-00000008"]
    assert sorted(path.name for path in (tmp_path / "b").glob("step-*")) == kept


@pytest.fixture(scope="module")
def finished(model, splits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    learn(model, splits, magnitude_prior(model), SHORT, checkpoints=Location(folder))
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "checkpoints")


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGE = {
    "truncated": lambda data: data[: len(data) // 2],
    "a bit of the state": lambda data: flip(data, len(data) - 100),
    "a digit of the header": lambda data: data.replace(b'seed\\": 0', b'seed\\": 1'),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(model, splits, finished, folder, damage, caplog):
    (file,) = (folder / "step-00000008").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    with caplog.at_level(logging.WARNING):
        learn(model, splits, magnitude_prior(model), SHORT, checkpoints=Location(folder))
    assert "step-00000008" in caplog.text and "damaged" in caplog.text
    torch.testing.assert_close(state_of(folder, 8), state_of(finished, 8), rtol=0, atol=0)


def test_nothing_is_deleted_when_every_checkpoint_is_damaged(model, splits, folder):
    for file in folder.glob("step-*/*"):
        file.write_bytes(b"")
    with pytest.raises(UserError, match="no good checkpoint"):
        learn(model, splits, magnitude_prior(model), SHORT, checkpoints=Location(folder))
    assert len(list(folder.glob("step-*/*"))) == 2


def test_a_changed_run_is_refused_by_name(model, splits, folder):
    def refusal(model=model, splits=splits, **changes):
        with pytest.raises(UserError, match="other settings") as error:
            learn(
                model, splits, magnitude_prior(model), replace(SHORT, **changes), checkpoints=Location(folder)
            )
        return str(error.value)

    assert "--learning-rate was 0.0005, now 0.001" in refusal(learning_rate=1e-3)
    assert "--recipe was graded, now paper" in refusal(recipe="paper")
    assert "--state was lean, now full" in refusal(state="full")
    assert "changed: the data." in refusal(splits=english_splits(seed=1))
    other = copy.deepcopy(model)
    other.model.layers[1].mlp.up_proj.weight.mul_(2)
    assert "changed: the model" in refusal(model=other)


def test_a_newer_checkpoint_is_refused_by_name(model, splits, folder):
    (file,) = (folder / "step-00000008").iterdir()
    with safe_open(file, "pt") as content:
        metadata = content.metadata()
    save_file({name: t.clone() for name, t in load_file(file).items()}, file, metadata | {"version": "5"})
    with pytest.raises(UserError, match="format version 5"):
        learn(model, splits, magnitude_prior(model), SHORT, checkpoints=Location(folder))


@pytest.mark.parametrize(
    ("stored", "recipe", "begun"),
    [("v1", "lean", "lean"), ("v1-auto", "auto", "quick"), ("v2", "auto", "graded")],
)
def test_a_stored_checkpoint_resumes_with_its_own_recipe(tmp_path, stored, recipe, begun):
    folder = shutil.copytree(FIXTURES / f"checkpoints-{stored}", tmp_path / "checkpoints")
    options = LearnOptions(recipe=recipe, steps=4)
    resumed = fixture_run(folder, as_begun(options, stored_identity(Location(folder))))
    straight = fixture_run(tmp_path / "new", replace(options, **{"recipe": "auto"} | FORMER.get(begun, {})))
    assert resumed.recipe == begun
    assert resumed.history[1].seconds_left != straight.history[1].seconds_left  # its past is the fixture's
    found, expected = (state_of(run, 4)["logits"] for run in (folder, tmp_path / "new"))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5 if found.is_floating_point() else 2)
    # The run has now written checkpoints of its own, and the same command must still find them good.
    assert fixture_run(folder, as_begun(options, stored_identity(Location(folder)))).recipe == begun


def test_a_loss_that_turns_nan_keeps_the_last_good_checkpoint(model, splits, finished, tmp_path, monkeypatch):
    step = Trainer.step

    def poisoned(trainer, number, batch):
        if number == 5:
            trainer.flat.frozen[0] = torch.nan
        step(trainer, number, batch)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="stopped being finite by step 6"):
        patch.setattr(Trainer, "step", poisoned)
        learn(model, splits, magnitude_prior(model), SHORT, checkpoints=Location(tmp_path))
    assert max(path.name for path in tmp_path.iterdir()) == "step-00000004"
    learn(model, splits, magnitude_prior(model), SHORT, checkpoints=Location(tmp_path))
    torch.testing.assert_close(state_of(tmp_path, 8), state_of(finished, 8), rtol=0, atol=0)


def test_checkpoints_are_written_by_time_too(model, splits, tmp_path):
    options = replace(SHORT, steps=3, checkpoint_every=100, checkpoint_minutes=1e-9, keep_checkpoints=5)
    learn(model, splits, magnitude_prior(model), options, checkpoints=Location(tmp_path))
    assert len(list(tmp_path.glob("step-*"))) == 3


def test_layers_that_the_prior_leaves_dense_stay_dense(model, splits):
    prior = magnitude_prior(model, keep_dense=["down_proj"])
    assert learn(model, splits, prior, SHORT).mask.names == prior.mask.names
    with pytest.raises(UserError, match="masks none of the layers"):
        learn(model, splits, prior, replace(SHORT, prune_only=["down_proj"]))


def test_a_prior_must_have_the_same_pattern(model, splits):
    with pytest.raises(UserError, match="The prior is 4:8, not 2:4"):
        learn(model, splits, magnitude_prior(model, "4:8"), SHORT)
