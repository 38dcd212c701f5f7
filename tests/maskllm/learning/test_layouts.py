"""Real DeepSpeed on several CPU workers, against one plain process."""

import json
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
from safetensors import safe_open

from maskllm.learning.layout import Piece, Shard, assemble
from maskllm.masks import difference, load_mask
from support import layout_worker
from support.models import save_tiny_model

LAYOUTS = {"DP2": (2, 1), "DP3": (3, 1), "TP2": (2, 2), "TP2xDP2": (4, 2)}
# The regulariser is so large that the gradient is clipped, by a norm over all workers.
JOBS = {"fp32": {"state": "lean-fp32", "regularizer": 3.0, "recipe": "lean"}, "lean": {"noise": 0.3}}
TRAINED = {
    "weights": {"state": "lean-fp32", "update_weights": True},
    "fixed": {"recipe": "fixed", "update_weights": True, "start_scale": 1.5},
}
EXTRA_JOBS = {
    "DP2": [
        {"name": "moved", **JOBS["fp32"], "stop_at": 4},
        {"name": "moved-lean", **JOBS["lean"], "stop_at": 4},
    ],
    "TP2": [
        {"name": "moved", **JOBS["fp32"]},
        {"name": "moved-lean", **JOBS["lean"]},
        {"name": "compiled", **JOBS["fp32"], "compile": True, "recompute": 2},
    ],
    "TP2xDP2": [{"name": name, **job} for name, job in TRAINED.items()],
}


def launch(folder, workers, jobs):
    with ExitStack() as stack:
        processes = []
        for rank in range(workers):
            command = [
                sys.executable,
                layout_worker.__file__,
                folder,
                str(rank),
                str(workers),
                json.dumps(jobs),
            ]
            processes.append(stack.enter_context(subprocess.Popen(command)))
            stack.callback(processes[-1].kill)
        assert [process.wait(timeout=900) for process in processes] == [0] * workers


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("torch.compile needs g++ on a CPU")
    folder = tmp_path_factory.mktemp("layouts")
    # Grouped queries, and sizes that two workers cannot split evenly.
    sizes = {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 204}
    save_tiny_model(folder / "model", initializer_range=0.1, tie_word_embeddings=True, **sizes)
    for name, job in (JOBS | TRAINED).items():
        layout_worker.run_job(folder, f"alone-{name}", **job)
    for layout, (workers, split) in LAYOUTS.items():
        jobs = [{"name": f"{layout}-{name}", **job} for name, job in JOBS.items()]
        jobs += EXTRA_JOBS.get(layout, [])
        launch(folder, workers, [job | {"tensor_parallel": split} for job in jobs])
    return folder


def final(folder, run, tensor):
    """A tensor of the last checkpoint, whole, with all weights end to end."""
    parts = {}
    for file in (folder / run / "step-00000010").iterdir():
        with safe_open(file, "pt") as content:
            for fields in json.loads(content.metadata()["header"])["pieces"]:
                piece = Piece(**fields | {"shard": Shard(**fields["shard"])})
                parts.setdefault(piece.shard.name, []).append((piece, content.get_tensor(tensor)[piece.span]))
    return torch.cat([assemble(parts[name]) for name in sorted(parts)])


@pytest.mark.parametrize("run", [*(f"{layout}-fp32" for layout in LAYOUTS), "moved", "compiled"])
def test_float32_logits_agree_with_one_worker(folder, run):
    torch.testing.assert_close(
        final(folder, run, "logits"), final(folder, "alone-fp32", "logits"), rtol=0, atol=1e-5
    )
    losses, expected = (json.loads((folder / f"{name}.json").read_text()) for name in (run, "alone-fp32"))
    assert losses == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("run", [*(f"{layout}-lean" for layout in LAYOUTS), "moved-lean"])
def test_lean_patterns_agree_with_one_worker(folder, run):
    found, expected = (final(folder, name, "logits").float() for name in (run, "alone-lean"))
    found, expected = (
        z.argsort(dim=1, descending=True, stable=True)[:, :2].sort().values for z in (found, expected)
    )
    assert (found == expected).all(1).float().mean() >= 0.999
    masks = [load_mask(folder / f"{name}.safetensors") for name in (run, "alone-lean")]
    assert max(difference(*masks).values()) < 0.01


@pytest.mark.parametrize("run", TRAINED)
def test_trained_weights_agree_with_one_worker(folder, run):
    found, expected = final(folder, run, "weights"), final(folder, f"alone-{run}", "weights")
    assert (found - expected).abs().gt(1e-5).float().mean() < 0.001


def test_each_worker_holds_only_its_share_of_the_state(folder):
    (whole,) = (folder / "alone-fp32" / "step-00000010").iterdir()
    shares = list((folder / "TP2xDP2-fp32" / "step-00000010").iterdir())
    assert len(shares) == 4
    assert max(file.stat().st_size for file in shares) < 0.5 * whole.stat().st_size
