import csv

import numpy as np
import pytest
import torch

from maskllm import oneshot
from maskllm.config.prune import PruneOptions, SensitivityOptions
from maskllm.data import Splits, token_samples
from maskllm.oneshot import sensitivity
from support.cli import run_json
from support.models import tiny_model

CPU = torch.device("cpu")


def test_each_cost_is_that_of_pruning_the_layer_alone():
    rng = np.random.default_rng(0)
    splits = Splits(*(token_samples(rng.integers(3, 512, 4 * 32), 32, None) for _ in range(3)))
    ids = splits.validation.batch(0, 2).input_ids
    model = tiny_model(initializer_range=0.2)
    found = sensitivity.measure(
        model, splits, SensitivityOptions(score_windows=2, keep_dense=["o_proj"]), CPU
    )

    assert found.dense == pytest.approx(
        tiny_model(initializer_range=0.2)(ids, labels=ids).loss.exp().item(), rel=1e-5
    )
    assert found.dense == pytest.approx(model(ids, labels=ids).loss.exp().item(), rel=1e-5)
    assert len(found.costs) == 12 and found.worst == 1
    assert [c.increase for c in found.costs] == sorted((c.increase for c in found.costs), reverse=True)
    for cost in found.costs:
        alone = tiny_model(initializer_range=0.2)
        oneshot.prune(alone, splits.train, PruneOptions(prune_only=[cost.layer]), CPU)
        assert cost.perplexity == pytest.approx(alone(ids, labels=ids).loss.exp().item(), rel=1e-5)


def test_the_command_writes_a_table_a_plot_and_a_list_that_prune_takes(tmp_path, tiny_llama, text_file):
    common = ["--model", tiny_llama, "--data", text_file, "--seq-len", 32, "--calibration-samples", 4]
    result = run_json("sensitivity", *common, "--worst", 3, "--score-windows", 2, "--out", tmp_path / "s")
    with (tmp_path / "s/sensitivity.csv").open(newline="") as file:
        ranked = [row["layer"] for row in csv.DictReader(file)]
    assert len(ranked) == 14 and result["keep_dense"] == ranked[:3]
    assert (tmp_path / "s/sensitivity.png").read_bytes().startswith(b"\x89PNG")

    pruned = run_json(
        "prune", *common, "--keep-dense", tmp_path / "s/keep-dense.txt", "--out", tmp_path / "p"
    )
    assert sorted(pruned["dense_layers"]) == sorted(ranked[:3])
