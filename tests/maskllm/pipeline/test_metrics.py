import json
import math
import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from maskllm.errors import UserError
from maskllm.io.storage import Location
from maskllm.pipeline.metrics import open_metrics

FIXTURE = Path(__file__).parents[2] / "fixtures" / "run-v1" / "metrics.jsonl"


def record(folder, losses, project=""):
    with open_metrics(Location(folder), project, "0123abcd", {"steps": 9}) as metrics:
        for step, loss in losses:
            metrics.write({"step": step, "steps": 9, "loss": loss, "validation_loss": None})


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_steps_that_come_again_replace_the_lost_ones(tmp_path):
    record(tmp_path, [(1, 1.0), (2, 2.0), (3, 3.0), (2, 2.5), (3, 3.5), (4, 4.5)])  # a worker's restart
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"version": 1, "st')  # a kill
    record(tmp_path, [(4, 4.75), (5, 5.0)])

    expected = [(1, 1.0), (2, 2.5), (3, 3.5), (4, 4.75), (5, 5.0)]
    assert [(row["step"], row["loss"]) for row in rows(tmp_path)] == expected
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(point.step, point.value) for point in board.Scalars("loss")] == expected
    assert board.Tags()["scalars"] == ["loss"]
    assert len({file.name.split(".")[3] for file in (tmp_path / "tensorboard").iterdir()}) == 3  # seconds


def test_lines_lost_in_a_kill_come_back_from_the_history(tmp_path):
    record(tmp_path, [(1, 1.0), (4, 4.0)])
    with open_metrics(Location(tmp_path), "", "0123abcd", {}) as metrics:
        metrics.complete({"step": step, "loss": float(step)} for step in (0, 2, 4))
    assert [(row["step"], row.get("loss")) for row in rows(tmp_path)] == [(0, None), (1, 1), (2, 2), (4, 4)]


def test_a_loss_that_is_not_finite_leaves_valid_json(tmp_path):
    record(tmp_path, [(1, math.nan)])
    assert rows(tmp_path) == [{"version": 1, "step": 1, "steps": 9}]


def test_version_1_is_continued_and_a_newer_one_refused(tmp_path):
    shutil.copy(FIXTURE, tmp_path)
    record(tmp_path, [(2, 1.0)])
    assert [row["step"] for row in rows(tmp_path)] == [0, 1, 2]
    (tmp_path / "metrics.jsonl").write_text('{"version": 2, "step": 0}\n')
    with pytest.raises(UserError, match="version 2"):
        record(tmp_path, [(2, 1.0)])


def test_weights_and_biases_gets_the_metrics(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    try:
        record(tmp_path, [(1, 1.125), (2, 2.375)], project="my-masks")
    finally:
        wandb.teardown()
    (log,) = tmp_path.glob("wandb/offline-run-*/run-0123abcd.wandb")
    assert all(text in log.read_bytes() for text in (b"my-masks", b"loss", b"1.125", b"2.375"))
