"""--max-hours."""

import itertools
import json
from types import SimpleNamespace

import pytest

import maskllm
from maskllm.evaluation.paired import paired_check
from maskllm.learning.blockwise.lessons import Lessons
from maskllm.learning.remedies import by_blocks
from maskllm.learning.trainer import Trainer
from maskllm.pipeline import rounds, scoring, spec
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
    monkeypatch.setattr(spec, "fitting_recipe", lambda _, named, *__: by_blocks(named))
    monkeypatch.setattr(spec, "TASK_WINDOW", 256)
    monkeypatch.setattr(rounds, "is_good_enough", lambda inputs, _: inputs.run.config.steps == 4)
    options["model"] = save_tiny_model(options["out"].parent / "long", max_position_embeddings=512)
    del options["seq_len"]
    report = maskllm.run(**options, max_hours=1)
    assert (report.recipe, report.steps, report.seq_len) == ("blockwise", 4, 256)
    assert maskllm.run(**options, max_hours=1) == report


@pytest.mark.slow
def test_rounds_by_blocks_end_once_one_gains_nothing(options, monkeypatch):
    steps = Lessons.steps

    def futile_when_extended(lessons, count, *others):
        if lessons.options.steps > 8:
            monkeypatch.setattr(lessons, "result", lambda _: others[0])  # the version that it started from
        return steps(lessons, count, *others)

    monkeypatch.setattr(Lessons, "steps", futile_when_extended)
    monkeypatch.setattr(rounds, "is_good_enough", lambda inputs, _: inputs.run.config.steps == 32)
    report = maskllm.run(**options | {"steps": 8}, recipe="blockwise", max_hours=1)
    assert report.steps == 16 and report.best_step
    assert any("More steps no longer helped" in note for note in report.notes)


def test_a_run_whose_hours_are_spent_decides_and_says_what_would_help(options):
    report = maskllm.run(**options, max_hours=1e-6)
    assert report.steps == 2 and report.decision.outcome != "pass"
    assert any("did not meet the margin" in note for note in report.notes)


@pytest.mark.parametrize(("spent", "steps"), [(1000, 2000), (2900, 1500), (3200, 0), (4000, 0)])
def test_a_round_takes_the_steps_that_the_hours_leave(spent, steps):
    config, training = SimpleNamespace(steps=1000, max_hours=1), SimpleNamespace(seconds=1000)
    assert rounds.next_steps(config, training, spent, overhead=100) == steps


@pytest.mark.parametrize(
    ("best_step", "standing", "gains"),
    [
        (900, [-0.3, 0.5], True),
        (500, [-0.3, 0.5], False),
        (1000, [-0.5, 0.5], False),  # it was kept because it unlearned loops
        (1000, [-0.5, 0.6], True),
        (1000, [], True),  # as an earlier release stored it
    ],
)
def test_a_round_gains_if_its_later_half_beats_the_round_before(best_step, standing, gains):
    standings = {"250": [-0.9, 0.1], "500": [-0.4, 0.5], "1000": standing}
    training = SimpleNamespace(best_step=best_step, standing=standing)
    assert rounds.still_gains(1000, training, standings) == gains


@pytest.mark.parametrize(("lost", "won"), [(10, 10), (12, 10), (20, 10), (40, 40), (0, 0)])
def test_validation_passes_where_four_times_as_many_such_examples_would(lost, won):
    scores = [(1, 0)] * lost + [(0, 1)] * won + [(1, 1)] * (800 - lost - won)
    check, larger = (paired_check("exact_match", scores * n, 800 * n, 1) for n in (1, 4))
    decision = Decision(**vars(check), margin=1, checks=[check])
    assert rounds.would_pass(decision, 3200) == (larger.outcome == "pass")
