import json
import shutil
from pathlib import Path

import pytest
import torch

from maskllm.exports.pack import pack_model
from maskllm.packed import SparseLinear
from maskllm.report.run import RunReport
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
    assert all(row["dense_ms"] > 0 < row["sparse_ms"] for row in found["batches"])
    assert (found["weight_bytes"]["sparse"] < found["weight_bytes"]["dense"]) == (device == "cuda")


def test_each_forms_time_reaches_the_table_and_the_report(tmp_path, monkeypatch):
    def seconds(work, device):  # a clock on which each packed layer takes 1 ms, and any other 3
        ticks = []
        with torch.nn.modules.module.register_module_forward_hook(
            lambda module, *_: ticks.append(
                {SparseLinear: 0.001, torch.nn.Linear: 0.003}.get(type(module), 0)
            )
        ):
            work()
        return sum(ticks)

    monkeypatch.setattr("maskllm.bench.compare.seconds", seconds)
    run = shutil.copytree(Path(__file__).parents[2] / "fixtures/report-v2", tmp_path / "run")
    code, out, err = bench(save(tmp_path / "model"), "--update-report", run, "--device", "cpu", "--json")
    assert code == 0, err
    one, three, _ = json.loads(out)["batches"]
    # Two blocks of seven layers, and the head.
    assert (one["dense_ms"], one["sparse_ms"], one["layer_speedup"]) == pytest.approx((45, 17, 3))
    assert three["sparse_tokens_per_second"] == pytest.approx(176.47, abs=0.01)
    measured = {x.format: x.measured_speedups for x in RunReport.load(run).choices if x.measured_speedups}
    assert measured == {"packed": pytest.approx([2.647, 2.647], abs=0.001)}
    page = (run / "report.html").read_text()
    assert "2.65" in page and "transformers on a CPU" in page


def test_a_folder_with_zeros_is_told_that_they_save_nothing(tmp_path):
    code, out, _ = bench(save(tmp_path, packed=False))
    assert code == 0 and "Speed-up" in out and "saves neither bytes nor time" in out and "9/16" in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "no 2:4 sparse layer"),
        (("--context", "257"), "256 pos"),
        (("--update-report", "absent"), "finished run"),
        (("--reply-tokens", "9"), "Add --prompts"),
    ],
)
def test_refusals(tiny_llama, flags, message):
    code, _, err = bench(tiny_llama, *flags)
    assert code == 2 and message in err
