"""Going on from a run's checkpoints: more steps, and the best mask so far."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from maskllm.config.learn import LearnOptions
from maskllm.errors import UserError
from maskllm.evaluation.in_memory import perplexity
from maskllm.io.storage import Location
from maskllm.learning import Interrupted, learn
from maskllm.learning.trainer import Trainer
from maskllm.masks import load_mask
from maskllm.masks.load import apply_with_weights
from support.cli import run_json
from support.learning import english_splits, magnitude_prior, state_of, stop_after, trained_model
from support.models import english, tiny_tokenizer

SHORT = LearnOptions(steps=4, update_weights=True, checkpoint_every=3, validate_every=3)
LONG = replace(SHORT, steps=10)


def run(folder, options, splits=None, **keywords):
    model = trained_model()
    prior = magnitude_prior(model, smallest=True)
    return learn(model, splits or english_splits(), prior, options, checkpoints=Location(folder), **keywords)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run(folder := tmp_path_factory.mktemp("finished"), SHORT)
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "checkpoints")


def test_an_extended_run_ends_near_an_unbroken_one(tmp_path):
    short, long = (LearnOptions(steps=steps, prior_strength=0.6) for steps in (25, 100))
    first, extended, unbroken = (
        run(tmp_path / "a", short),
        run(tmp_path / "a", long),
        run(tmp_path / "b", long),
    )
    # The distance from the dense model over the last steps, when the mask is hard.
    before, after, goal = (sum(e.loss for e in r.history[-3:]) / 3 for r in (first, extended, unbroken))
    assert after < 0.8 * before and after < 1.2 * goal
    assert extended.history[: len(first.history)] == first.history
    assert first.history[-1].hardness > extended.history[len(first.history)].hardness


def test_a_kill_during_an_extension_changes_nothing_and_no_window_comes_twice(folder, tmp_path, monkeypatch):
    straight, seen, step = shutil.copytree(folder, tmp_path / "straight"), [], Trainer.step
    expected = run(straight, LONG)

    def dying(trainer, number, batch):
        seen.append(number)
        assert torch.equal(batch.input_ids, english_splits().train.batch(4 * number, 4).input_ids)
        if seen in ([4, 5], [4, 5, 4, 5, 6, 7]):  # before the extension's first checkpoint, and after it
            raise KeyboardInterrupt
        step(trainer, number, batch)

    monkeypatch.setattr(Trainer, "step", dying)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            run(folder, LONG)
    assert run(folder, LONG).mask.fingerprint() == expected.mask.fingerprint()
    assert seen[6:] == [6, 7, 8, 9]
    torch.testing.assert_close(state_of(folder, 10), state_of(straight, 10), rtol=0, atol=0)


def test_only_the_schedule_and_the_training_text_may_change_with_more_steps(folder):
    for changes, named in [
        ({"steps": 3}, "--steps was 4, now 3"),
        ({"seed": 1}, "--seed was 0, now 1"),
        ({"embedding_learning_rate": 0}, "--embedding-learning-rate was"),
        ({"format": "packed-int4"}, "--format was hf, now packed-int4"),
    ]:
        with pytest.raises(UserError, match=named):
            run(folder, replace(LONG, **changes))
    further = replace(english_splits(), train=english_splits(seed=1).train)
    assert (
        run(folder, replace(SHORT, steps=5, learning_rate=1e-4, format="packed"), further).history[-1].step
        == 5
    )


def test_a_stopped_run_leaves_its_best_mask_and_weights_as_ordinary_files(folder):
    events = []
    with pytest.raises(Interrupted):
        run(folder, LONG, should_stop=stop_after(3), observe=events.append)
    (best,) = folder.glob("best-*")
    assert best.name == "best-00000006"
    model, (validated,) = trained_model(), [event for event in events if event.validation_loss]
    apply_with_weights(model, load_mask(best / "mask.safetensors"), load_file(best / "weights.safetensors"))
    loss = perplexity(model, english_splits().validation).loss
    assert loss == pytest.approx(validated.validation_loss, abs=1e-4)

    dense, text, stopped = folder.parent / "dense", folder.parent / "text.txt", folder.parent
    trained_model().save_pretrained(dense)
    tiny_tokenizer().save_pretrained(dense)
    run_json("export", "--model", dense, "--mask", stopped, "--out", stopped / "hf")
    exported = AutoModelForCausalLM.from_pretrained(stopped / "hf")
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=0)
    text.write_text(english()[:2000])
    both = run_json("eval", "--model", dense, "--mask", stopped, "--compare", stopped / "hf", "--data", text)
    assert both["results"][0]["loss"] == both["results"][1]["loss"]
