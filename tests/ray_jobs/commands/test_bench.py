import json

import pytest
import torch

from maskllm.exports.pack import pack_model
from support.cli import run_cli
from support.models import tiny_model
from support.sparse import random_mask


def save(folder, family="llama", packed=True):
    model = tiny_model(family, dtype=torch.bfloat16)
    mask = random_mask(model)
    pack_model(model, mask) if packed else mask.apply(model)
    model.save_pretrained(folder)
    return folder


def bench(folder, *flags):
    return run_cli("bench", "--model", folder, "--batch-sizes", "1", "3", "--context", "20", *flags)


@pytest.mark.parametrize("family", ["mistral", "gpt2"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_times_both_forms_and_names_the_kernel(family, device, tmp_path):
    code, out, err = bench(save(tmp_path, family), "--device", device, "--json")
    assert code == 0, err
    found = json.loads(out)
    assert ("need an NVIDIA GPU" if device == "cpu" else "tensor cores") in found["kernel"]
    assert [row["batch"] for row in found["batches"]] == [1, 3]
    for row in found["batches"]:
        assert row["speedup"] == pytest.approx(row["dense_ms"] / row["sparse_ms"])
        assert row["sparse_tokens_per_second"] == pytest.approx(1000 * row["batch"] / row["sparse_ms"])
    assert (found["weight_bytes"]["sparse"] < found["weight_bytes"]["dense"]) == (device == "cuda")


def test_a_folder_with_zeros_is_told_that_they_save_nothing(tmp_path):
    code, out, _ = bench(save(tmp_path, packed=False))
    assert code == 0 and "Speed-up" in out and "saves neither bytes nor time" in out and "9/16" in out


@pytest.mark.parametrize(
    ("flags", "message"), [((), "no 2:4 sparse layer"), (("--context", "257"), "256 pos")]
)
def test_refusals(tiny_llama, flags, message):
    code, _, err = bench(tiny_llama, *flags)
    assert code == 2 and message in err
