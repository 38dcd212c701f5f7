"""Real DeepSpeed on several CPU workers, against one plain process."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open

from maskllm.learning.parallel.layout import Piece, Shard, assemble
from maskllm.masks import difference, load_mask
from support import layout_worker
from support.architectures import tiny_architecture
from support.learning import write_pairs
from support.models import english, save_tiny_model

pytestmark = pytest.mark.slow

LAYOUTS = {"DP2": (2, 1), "DP3": (3, 1), "TP2": (2, 2), "TP2xDP2": (4, 2)}
# The regulariser is so large that the gradient is clipped, by a norm over all workers.
JOBS = {"fp32": {"state": "lean-fp32", "regularizer": 3.0, "noise": 0.3}, "lean": {"noise": 0.3}}
TRAINED = {
    "weights": {"state": "lean-fp32", "update_weights": True},
    "fixed": {"recipe": "fixed", "update_weights": True, "start_scale": 1.5},
    # Its head is not tied, it has norms inside the attention, and the shards cut the groups of one scale.
    "int4": {"state": "lean-fp32", "update_weights": True, "model": "qwen3", "format": "packed-int4"},
    "experts": {"state": "lean-fp32", "update_weights": True, "model": "mixtral"},
    "experts-alone": {
        "state": "lean-fp32",
        "update_weights": True,
        "model": "mixtral",
        "prune_only": "experts",
    },
    "fp8": {"recipe": "fixed", "update_weights": True, "format": "packed-fp8-dynamic"},
}
PROMPTED = {name: JOBS["fp32"] | {"objective": name, "model": "sentinels"} for name in ("prefix", "span")}
TASK = {"task": {"hidden_weight": 5, "distill_temperature": 2, "state": "lean-fp32"}}
# New replies come at steps 2, 4, 6 and 8, and the last two steps read the pairs again.
OWN_REPLIES = TASK["task"] | {"own_replies": 0.8, "vary_prompts": 0.3, "data": "pairs.jsonl"}
GEMMA4 = {name: JOBS["fp32"] | {"model": name} for name in ("gemma4_text", "gemma4_unified")}
EXTRA_JOBS = {
    "DP2": [
        {"name": "moved", **JOBS["fp32"], "stop_at": 4},
        {"name": "moved-lean", **JOBS["lean"], "stop_at": 4},
        {"name": "moved-weights", **TRAINED["weights"], "stop_at": 4},
        {"name": "moved-replies", **OWN_REPLIES, "stop_at": 5},
    ],
    "TP2": [
        {"name": "moved", **JOBS["fp32"]},
        {"name": "moved-lean", **JOBS["lean"]},
        {"name": "moved-weights", **TRAINED["weights"]},
        {"name": "moved-replies", **OWN_REPLIES},
        *({"name": f"split-{name}", **job} for name, job in GEMMA4.items()),
        {"name": "compiled", **JOBS["fp32"], "compile": True, "recompute": 2},
        {"name": "compiled-prefix", **PROMPTED["prefix"], "compile": True},
    ],
    "TP2xDP2": [
        {"name": name, **job} for name, job in (TRAINED | PROMPTED | TASK | {"replies": OWN_REPLIES}).items()
    ],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    # Grouped queries, and sizes that two workers cannot split evenly.
    sizes = {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 204}
    save_tiny_model(folder / "model", initializer_range=0.1, tie_word_embeddings=True, **sizes)
    save_tiny_model(folder / "qwen3", "qwen3", initializer_range=0.1, **sizes)
    save_tiny_model(folder / "mixtral", "mixtral", initializer_range=0.1)
    save_tiny_model(folder / "sentinels", initializer_range=0.1, vocab_size=532, **sizes)
    # Cut by the 12 heads of some layers, two workers would each get half of a head in the others.
    heads = {"num_attention_heads": 12, "num_key_value_heads": 12, "num_global_key_value_heads": 3}
    tiny_architecture("gemma4_text", attention_k_eq_v=True, **heads).save_pretrained(folder / "gemma4_text")
    tiny_architecture("gemma4_unified").save_pretrained(folder / "gemma4_unified")
    (folder / "text.txt").write_text(english()[:20_000])
    write_pairs(folder / "pairs.jsonl")
    for name, job in (JOBS | TRAINED | PROMPTED | TASK | GEMMA4 | {"replies": OWN_REPLIES}).items():
        layout_worker.run_job(folder, f"alone-{name}", **job)
    groups = []
    for layout, (workers, split) in LAYOUTS.items():
        jobs = [{"name": f"{layout}-{name}", **job} for name, job in JOBS.items()]
        jobs += EXTRA_JOBS.get(layout, [])
        groups.append((workers, [job | {"tensor_parallel": split, "device": "cpu"} for job in jobs]))
    command = [sys.executable, "-m", layout_worker.__name__, folder, json.dumps(groups)]
    paths = os.pathsep.join([os.environ["PYTHONPATH"], *sys.path])
    subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, check=True, timeout=900)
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


@pytest.mark.parametrize("run", [*PROMPTED, *TASK, "compiled-prefix"])
def test_the_other_objectives_agree_with_one_worker(folder, run):
    found, expected = (final(folder, x, "logits") for x in (run, f"alone-{run.removeprefix('compiled-')}"))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("run", ["replies", "moved-replies"])
def test_learning_on_own_replies_agrees_with_one_worker(folder, run):
    def replies(name):
        with safe_open(min((folder / name / "step-00000010").iterdir()), "pt") as content:
            return json.loads(content.metadata()["header"])["progress"]["replies"]

    assert replies(run) == replies("alone-replies") != []
    found, expected = (final(folder, name, "logits") for name in (run, "alone-replies"))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", GEMMA4)
def test_a_model_whose_layers_have_different_heads_agrees_with_one_worker(folder, name):
    found, expected = (final(folder, f"{layout}-{name}", "logits") for layout in ("split", "alone"))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("run", [*TRAINED, "moved-weights"])
def test_trained_weights_agree_with_one_worker(folder, run):
    names = run, f"alone-{run.removeprefix('moved-')}"
    found, expected = (torch.load(folder / f"{name}.pt") for name in names)
    assert found.keys() == expected.keys() >= {"model.embed_tokens.weight", "model.norm.weight"}
    # In another order of sums, a rare weight rounds the other way. Losing one sample moves nearly all.
    for name, weight in expected.items():
        assert (found[name] - weight).abs().gt(1e-5).float().mean() < 0.001, name
    losses = [json.loads((folder / f"{name}.json").read_text()) for name in names]
    assert losses[0] == pytest.approx(losses[1], abs=2e-3)
    assert losses[0][1] < losses[0][0]


def test_each_worker_holds_only_its_share_of_the_state(folder):
    (whole,) = (folder / "alone-fp32" / "step-00000010").iterdir()
    shares = list((folder / "TP2xDP2-fp32" / "step-00000010").iterdir())
    assert len(shares) == 4
    assert max(file.stat().st_size for file in shares) < 0.5 * whole.stat().st_size
