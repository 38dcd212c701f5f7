"""--max-hours."""

import itertools
import json
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import maskllm
from maskllm.evaluation.paired import paired_check, projected_low
from maskllm.io.storage import Location
from maskllm.learning.blockwise.held_out import HeldOutText
from maskllm.learning.blockwise.lessons import Lessons
from maskllm.learning.blockwise.sparse_block import Version
from maskllm.learning.remedies import by_blocks
from maskllm.learning.trainer import Trainer
from maskllm.pipeline import rounds, scoring, spec
from maskllm.pipeline.folder import State, Training
from maskllm.report.decision import Decision
from support.learning import magnitude_mask
from support.models import english, save_tiny_model, tiny_model


@pytest.fixture
def options(tiny_llama, tmp_path):
    words = english().split()
    records = ({"prompt": " ".join(words[n : n + 4]), "completion": words[n + 4]} for n in range(0, 600, 5))
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    # So bad a start that every round gains.
    magnitude_mask(tiny_model(), smallest=True).save(worst := tmp_path / "worst.safetensors")
    paths = {"model": tiny_llama, "data": tmp_path / "pairs.jsonl", "out": tmp_path / "run"}
    return paths | {"prior": str(worst), "steps": 2, "seq_len": 64, "eval_windows": 2, "reply_tokens": 2}


def test_rounds_double_until_validation_passes_and_the_test_split_is_judged_once(options, monkeypatch):
    judged, compare, step, calls = [], scoring.compare, Trainer.step, itertools.count()

    def watched(run, splits, source):
        judged.append((run.config.steps, {tuple(each.prompt) for each in splits.examples("test")}))
        return compare(run, splits, source)

    def dying(*arguments):
        if next(calls) == 3:
            raise KeyboardInterrupt
        step(*arguments)

    monkeypatch.setattr(scoring, "compare", watched)
    monkeypatch.setattr(rounds, "lacks_only_examples", lambda *_: False)
    monkeypatch.setattr(rounds, "would_pass", lambda *_: judged[-1][0] == 8)
    monkeypatch.setattr(Trainer, "step", dying)
    with pytest.raises(KeyboardInterrupt):
        maskllm.run(**options, max_hours=1)
    assert not (options["out"] / "model").exists()
    report = maskllm.run(**options, max_hours=1)
    assert report.steps == 8 and maskllm.run(**options, max_hours=1) == report
    *validations, (_, tested) = judged
    assert [steps for steps, _ in validations] == [2, 4, 8]
    assert all(prompts and not prompts & tested for _, prompts in validations)


def test_a_task_that_auto_learns_by_blocks_keeps_its_window_in_a_further_round(options, monkeypatch):
    monkeypatch.setattr(spec, "fitting_recipe", lambda _, named, *__, **___: by_blocks(named))
    monkeypatch.setattr(spec, "TASK_WINDOW", 256)
    monkeypatch.setattr(rounds, "is_good_enough", lambda inputs, _: inputs.run.config.steps == 4)
    options["model"] = save_tiny_model(options["out"].parent / "long", max_position_embeddings=512)
    del options["seq_len"]
    report = maskllm.run(**options, max_hours=1)
    assert (report.recipe, report.steps, report.seq_len) == ("blockwise", 4, 256)
    assert maskllm.run(**options, max_hours=1) == report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trained", "event"),
    [(False, "none"), (True, "in a bucket"), (True, "killed"), (True, "finished before")],
)
def test_a_round_that_does_worse_gives_way_to_the_one_before(options, monkeypatch, request, trained, event):
    options |= {"steps": 8, "recipe": "blockwise", "update_weights": trained}
    alone, out = options["out"].with_name("alone"), options["out"]
    expected, steps, export = maskllm.run(**options | {"out": alone}), Lessons.steps, scoring.export_model

    def ruinous_when_extended(lessons, count, *others):
        if lessons.options.steps > 8:
            monkeypatch.setattr(lessons, "result", lambda _: Version(others[0].choices * 0, others[0].values))
            monkeypatch.setattr(HeldOutText, "error", lambda *_: next(falling))  # each block looks better
        return steps(lessons, count, *others)

    falling = itertools.count(-1, -1)
    monkeypatch.setattr(Lessons, "steps", ruinous_when_extended)
    monkeypatch.setattr(rounds, "is_good_enough", lambda inputs, _: inputs.run.config.steps == 32)
    if event == "in a bucket":
        options["out"] = str(request.getfixturevalue("s3") / "run")
    if event == "finished before":
        shutil.copytree(alone, out)
    if event == "killed":
        monkeypatch.setattr(scoring, "export_model", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            maskllm.run(**options, max_hours=1)
        monkeypatch.setattr(scoring, "export_model", export)
    for margin in (1, 2):  # judging again starts no further round
        report = maskllm.run(**options, max_hours=1, margin=margin)
        assert (report.steps, report.best_step) == (16, expected.best_step) and expected.best_step
        assert report.perplexity == expected.perplexity
        assert any("did not beat the one before" in note for note in report.notes)
        assert any("More steps no longer helped" in note for note in report.notes)
        weights = [
            (Location(each) / "model/model.safetensors").read_bytes() for each in (options["out"], alone)
        ]
        assert weights[0] == weights[1]
    assert not (Location(options["out"]) / "round-before").size()


def test_no_hours_go_into_a_run_whose_test_split_is_too_small_for_any_pass(options, caplog):
    with caplog.at_level("INFO"):
        report = maskllm.run(**options, max_hours=1)
    assert report.steps == 2 and "not even the dense model would pass" in caplog.text


def test_a_run_whose_hours_are_spent_decides_and_says_what_would_help(options, monkeypatch):
    monkeypatch.setattr(rounds, "lacks_only_examples", lambda *_: False)
    report = maskllm.run(**options, max_hours=1e-6)
    assert report.steps == 2 and report.decision.outcome != "pass"
    assert any("did not meet the margin" in note for note in report.notes)


@pytest.mark.parametrize(("spent", "steps"), [(1000, 2000), (2900, 1500), (3200, 0), (4000, 0)])
def test_a_round_takes_the_steps_that_the_hours_leave(spent, steps):
    config, training = SimpleNamespace(steps=1000, max_hours=1), SimpleNamespace(seconds=1000)
    assert rounds.next_steps(config, training, spent, overhead=100) == steps


@pytest.mark.parametrize(
    ("before", "standing", "gives_way"),
    [
        ([-0.4, 0.5], [-0.3, 0.5], False),
        ([-0.4, 0.5], [-0.5, 0.6], False),
        ([-0.4, 0.5], [-0.4, 0.5], True),
        ([-0.4, 0.5], [-0.5, 0.5], True),  # learning kept it because it unlearned loops
        ([], [-0.5, 0.5], False),  # as an earlier release stored it
    ],
)
def test_a_round_must_beat_the_one_before_by_some_measure(before, standing, gives_way):
    rest = {"history": [], "seconds": 1, "workers": 1, "gpus": 0, "device": "CPU", "weights_changed": False}
    then, now = (
        Training(best_step=steps, tokens=64 * steps, notes=[], standing=figures, **rest)
        for steps, figures in ((500, before), (1000, standing))
    )
    state = rounds.with_better_round(State(settings={}, training=now, round_before=then))
    assert (state.gave_way, state.training.best_step) == (gives_way, 500 if gives_way else 1000)
    assert state.training.tokens == now.tokens  # they were spent all the same


@pytest.mark.parametrize(
    ("best_step", "gave_way", "gains"), [(900, False, True), (500, False, False), (1000, True, False)]
)
def test_a_round_gains_if_its_later_half_beats_the_round_before(best_step, gave_way, gains):
    assert rounds.still_gains(1000, SimpleNamespace(best_step=best_step), gave_way) == gains


def decided(lost, won, examples, times=1):
    scores = [(1, 0)] * lost + [(0, 1)] * won + [(1, 1)] * (examples - lost - won)
    check = paired_check("exact_match", scores * times, examples * times, 1)
    return Decision(**vars(check), margin=1, checks=[check])


@given(st.integers(0, 40), st.integers(0, 40), st.integers(80, 800), st.integers(1, 8))
@example(0, 0, 150, 4)  # with no difference, the interval narrows faster than by the square root
@example(0, 0, 800, 4)
@example(10, 10, 800, 4)
@example(12, 10, 800, 4)
@example(20, 10, 800, 4)
@example(40, 40, 800, 4)
def test_validation_passes_where_that_many_more_such_examples_would(lost, won, examples, times):
    seen, larger = decided(lost, won, examples), decided(lost, won, examples, times)
    assert projected_low(seen, larger.examples) == pytest.approx(larger.low, abs=1e-3)
    assert rounds.would_pass(seen, larger.examples) == (larger.outcome == "pass")


@pytest.mark.parametrize(
    ("lost", "tests", "futile"), [(0, 300, True), (1, 300, True), (2, 300, False), (0, 400, False)]
)
def test_rounds_are_futile_if_the_loss_is_small_and_a_copy_of_the_dense_model_would_not_pass(
    lost, tests, futile
):
    assert (decided(0, 0, 300).outcome, decided(0, 0, 400).outcome) == ("undecided", "pass")
    assert rounds.lacks_only_examples(decided(lost, 0, 150), tests) == futile
