import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

import maskllm
from maskllm.exports.pack import pack_model
from maskllm.model.layers import prunable_layers
from maskllm.oneshot.sensitivity import Cost
from maskllm.oneshot.sparsity_budget import costliest
from support.cli import run_cli, run_json
from support.learning import trained_model
from support.models import english

SMALL = {"texts": english()[:30_000].split("\n\n"), "seq_len": 32, "calibration_samples": 8}
KINDS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def share_of_zeros(model):
    weights = [layer.weight for layer in prunable_layers(model)]
    return sum(int((w == 0).sum()) for w in weights) / sum(w.numel() for w in weights)


@given(st.lists(st.tuples(st.integers(1, 9), st.floats(-1, 1)), min_size=14, max_size=14), st.integers(0, 60))
def test_the_choice_fits_fills_the_room_and_splits_no_fused_set(drawn, room):
    costs = [
        Cost(f"layers.{i // 7}.{KINDS[i % 7]}.weight", i // 7, "", size, 0, increase)
        for i, (size, increase) in enumerate(drawn)
    ]
    chosen = costliest(costs, room)
    left = room - sum(cost.weights for cost in costs if cost.layer in chosen)
    assert left >= 0
    for start, stop in ((0, 3), (3, 4), (4, 6), (6, 7)):
        for members in costs[start:stop], costs[7 + start : 7 + stop]:
            (dense,) = {cost.layer in chosen for cost in members}
            assert dense or sum(cost.weights for cost in members) > left


def test_cost_counts_for_each_weight():
    costs = [Cost(name, 0, "", size, 0, rise) for name, size, rise in (("a", 4, 3), ("b", 2, 2), ("c", 2, 2))]
    assert costliest(costs, 4) == {"b", "c"}


def test_the_measured_choice_beats_every_other_layer_of_its_size(tokenizer):
    dense = trained_model()
    settings = {"method": "magnitude", "prune_only": ["down_proj"], "score_windows": 64, **SMALL}

    def loss(**changes):
        model = copy.deepcopy(dense)
        mask = maskllm.prune(model, tokenizer, **settings | changes)
        assert len(mask.names) == 1
        return maskllm.evaluate(model, tokenizer, texts=SMALL["texts"], seq_len=32).loss

    # Each down_proj is a ninth of the weights, so one of the two meets this budget.
    alone = [loss(keep_dense=[f"layers.{block}"]) for block in range(2)]
    assert loss(sparsity=1 / 18) == min(alone) < max(alone)


def test_a_learned_model_meets_the_budget_and_packs_whole(tokenizer):
    model = trained_model()
    mask = maskllm.learn(model, tokenizer, sparsity=0.35, steps=3, **SMALL)
    assert 0.35 <= share_of_zeros(model) < 0.35 + 1 / 18
    assert pack_model(model, mask) == []


def test_the_command_reports_the_layers_and_refuses_early(tiny_llama, text_file, tmp_path):
    flags = ["--model", tiny_llama, "--method", "magnitude", "--sparsity", 0.4, "--out", tmp_path / "out"]
    code, _, err = run_cli("prune", *flags)
    assert code == 2 and "Give --data" in err
    result = run_json("prune", *flags, "--data", text_file, "--seq-len", 32)
    assert result["sparsity"] == pytest.approx(0.43, abs=0.03) and result["dense_layers"]
    assert "not needed for --sparsity" in result["notes"][0]
