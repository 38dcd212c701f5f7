"""Picking the best mask by the task's score."""

import json
import random

import pytest
import torch

import maskllm
from maskllm.config.data import DataOptions
from maskllm.config.learn import LearnOptions
from maskllm.data import open_splits
from maskllm.io import compact
from maskllm.io.storage import Location
from maskllm.learning import Interrupted, learn
from maskllm.learning.record.answers import WrittenTask, is_clearly_better
from maskllm.learning.record.recorder import Progress
from maskllm.masks.load import apply_with_weights
from maskllm.pipeline import training
from support.learning import magnitude_prior, stop_after
from support.models import save_tiny_model, tiny_model, tiny_tokenizer


def right(count, of=100):
    return [1.0] * count + [0.0] * (of - count)


def best_of(*masks):
    progress = Progress()
    for progress.step, (divergence, count) in enumerate(masks):
        progress.offer(divergence, right(count), "")
    return progress.best_step


def test_the_score_overrules_the_divergence_only_where_it_differs_clearly():
    assert best_of((3, 80), (2, 77)) == 1
    assert best_of((3, 80), (2, 70)) == 0
    assert best_of((2, 80), (3, 83)) == 0
    assert best_of((2, 80), (3, 90)) == 1
    assert best_of((4, 80), (3, 77), (2, 74), (1, 71)) == 1  # small losses do not add up


def test_equal_masks_seldom_seem_to_differ():
    draw = random.Random(0).random
    trials = [[[float(draw() < 0.9) for _ in range(200)] for _ in range(2)] for _ in range(1000)]
    assert 5 < sum(is_clearly_better(*pair) for pair in trials) < 40


def write_pairs(path, answer):
    records = ({"prompt": f"Number {n}:", "completion": answer(n)} for n in range(100, 300))
    path.write_text("\n".join(map(json.dumps, records)))
    return str(path)


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    """A model that gives the commonest answer. The others differ from it in their first or last word."""
    answers = [" yes it is"] * 5 + [" no it is", " yes it was"]
    path = write_pairs(tmp_path_factory.mktemp("task") / "pairs.jsonl", lambda n: answers[n % 7])
    splits = open_splits(DataOptions(data=(path,), split=("50", "45", "5")), tiny_tokenizer(), 64)
    model = tiny_model().requires_grad_()
    adam = torch.optim.Adam(model.parameters(), 4e-3)
    for step in range(45):
        batch = splits.train.batch(4 * step, 4)
        model(**batch.inputs(), labels=batch.labels).loss.backward()
        adam.step()
        adam.zero_grad()
    return model.requires_grad_(False), splits


def test_the_score_of_whole_answers_is_that_of_greedy_decoding(task):
    model, splits = task
    learned = learn(model, splits, magnitude_prior(model), LearnOptions(steps=10, recipe="task"))
    sparse = tiny_model()
    sparse.load_state_dict(model.state_dict())
    apply_with_weights(sparse, learned.mask, learned.weights)
    found = []
    for prompt, answer, *_ in splits.examples("validation"):
        ids = sparse.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=len(answer))
        found.append(float(ids[0, len(prompt) :].tolist() == answer))
    assert 5 < sum(found) < len(found) - 5
    assert sorted(learned.best_scores) == sorted(found)
    (event,) = (each for each in learned.history if each.step == learned.best_step)
    assert event.validation_score == pytest.approx(sum(found) / len(found))


def test_a_mask_that_scored_clearly_best_outlasts_a_stop_in_compressed_files(task, tmp_path, monkeypatch):
    monkeypatch.setattr(compact, "FEWEST", 1)
    model, splits = task
    options = LearnOptions(steps=6, validate_every=2, recipe="task", update_weights=True)

    def run(scores, folder, **how):
        marks = iter([score for score in scores for _ in range(8)])
        written = WrittenTask([[5, 6]] * 8, 2, lambda number, ids: next(marks), "")
        prior = magnitude_prior(model)
        return learn(model, splits, prior, options, task=written, checkpoints=Location(folder), **how)

    assert run([1, 1, 1, 1], tmp_path / "level").best_step != 4
    straight = run([0, 0, 1, 0], tmp_path / "straight")
    with pytest.raises(Interrupted):
        run([0, 0, 1], tmp_path / "stopped", should_stop=stop_after(5))
    resumed = run([0], tmp_path / "stopped")
    assert straight.best_step == resumed.best_step == 4
    torch.testing.assert_close(resumed.weights, straight.weights, rtol=0, atol=0)
    ends = [next(tmp_path.glob(f"{name}/step-*/*")) for name in ("straight", "stopped")]
    assert ends[1].parent.name == "step-00000006" and len(list(tmp_path.glob("stopped/step-*"))) == 1
    torch.testing.assert_close(*(dict(compact.CompactFile(file)) for file in ends), rtol=0, atol=0)


@pytest.mark.slow
def test_a_scorer_picks_the_mask_of_a_run_and_meets_the_test_split_only_afterwards(tmp_path):
    """It likes whatever it is shown first, which is the prior."""
    (scorer := tmp_path / "scorer.py").write_text(
        "seen = []\n"
        "def score(record, reply):\n"
        "    assert record['split'] == 'validation' or all(split == 'test' for split, _ in seen)\n"
        "    seen.append((record['split'], record['prompt']))\n"
        "    return seen.count(seen[-1]) == 1\n"
    )
    files = {}
    for name, split in {"data": "train", "validation_data": "validation", "test_data": "test"}.items():
        records = ({"prompt": f"{split} {n}:", "completion": " yes", "split": split} for n in range(12))
        (path := tmp_path / f"{split}.jsonl").write_text("\n".join(map(json.dumps, records)))
        files[name] = str(path)
    options = {"steps": 4, "seq_len": 32, "calibration_samples": 2, "reply_tokens": 3, "prior": "magnitude"}
    options |= {"model": str(save_tiny_model(tmp_path / "model")), "scorer": f"{scorer}:score"}
    report = maskllm.run(out=tmp_path / "run", **options, **files)
    scores = [each["validation_score"] for each in report.history if each["validation_loss"]]
    assert (scores, report.best_step) == ([1, 0], 0)


@pytest.mark.parametrize(
    ("answer", "flags", "reply"),
    [(" 7", {}, None), (" Add them.\n#### 7", {}, "So:\n#### 7"), (" 7", {"answer": r"\d"}, "It is 7.")],
)
def test_replies_are_written_only_where_a_part_of_them_counts(tmp_path, monkeypatch, answer, flags, reply):
    class Asked(Exception):
        pass

    def stop(*_, task, **__):
        raise Asked(task)

    monkeypatch.setattr(training.learning, "learn", stop)
    options = {"model": str(save_tiny_model(tmp_path / "model")), "seq_len": 32, "prior": "magnitude"}
    data = write_pairs(tmp_path / "pairs.jsonl", lambda n: answer)
    with pytest.raises(Asked) as asked:
        maskllm.run(out=tmp_path / "run", data=data, eval_windows=1, **options, **flags)
    (task,), encode = asked.value.args, tiny_tokenizer().encode
    assert bool(task) == bool(reply)
    if reply:
        assert len(task.prompts) == 8
        assert [task.score(0, encode(text)) for text in (reply, reply.replace("7", "8"))] == [1, 0]
