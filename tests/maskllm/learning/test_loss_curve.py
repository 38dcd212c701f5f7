"""Stored loss curves: a change that moves one changes what users' runs learn, and must say why.

To store new ones: PYTHONPATH=tests python tests/maskllm/learning/test_loss_curve.py
"""

import json
import tempfile
from pathlib import Path

import pytest

from maskllm.config.learn import LearnOptions
from support.learning import fixture_run
from support.recipes import FORMER

STORED = Path(__file__).parents[2] / "fixtures" / "loss-curves.json"
RUNS = {
    "default": {},
    "lean": FORMER["lean"],
    "paper": {"recipe": "paper", "micro_batch": 2},
    "trained weights": {"update_weights": True, "embedding_learning_rate": 0},
    "trained weights and embeddings": {"update_weights": True},
}


def curve(folder, name):
    learned = fixture_run(folder, LearnOptions(steps=16, device="cpu", **RUNS[name]))
    return [event.loss for event in learned.history[1:]]


@pytest.mark.parametrize("name", RUNS)
def test_the_loss_follows_the_stored_curve(tmp_path, name):
    # Processors differ in the last digit of a log-probability, and a divergence is a difference of those.
    assert curve(tmp_path, name) == pytest.approx(json.loads(STORED.read_text())[name], rel=2e-4, abs=2e-7)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        STORED.write_text(
            json.dumps({name: curve(Path(scratch, name), name) for name in RUNS}, indent=1) + "\n"
        )
