import pytest
import transformers

from maskllm.pipeline import budget
from maskllm.report import speeds
from support.cli import run_cli, run_json


@pytest.fixture
def command(tmp_path):
    """Llama-3-8B, the model of the speed benchmark."""
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    transformers.LlamaConfig(dtype="bfloat16", **sizes).save_pretrained(tmp_path)
    return ("plan", "--model", tmp_path)


def test_at_the_payback_both_ways_have_cost_the_same(command):
    found = run_json(*command, "--gpu-price", 2.5)
    assert found["cost"] == pytest.approx(2.5 * found["h100_hours"])

    def serving(format):
        return 2.5 * found["payback_tokens"] / speeds.TOKENS_PER_SECOND[format][-1] / 3600

    assert found["cost"] + serving(found["payback_format"]) == pytest.approx(serving("fp8"), rel=1e-3)
    assert found["disk"] > found["host_memory"] > 2 * 16e9
    out = run_cli(*command, "--gpu-price", 2.5)[1]
    assert all(words in out for words in ("Time on H100", "Repaid against dense FP8", "Disk", "Host memory"))


def test_generating_takes_the_benchmark_s_time_for_each_token_of_the_run(command):
    found = run_json(*command, "--steps", 20_000)
    written = found["generation_hours"] * 3600 * speeds.TOKENS_PER_SECOND["dense"][-1]
    assert found["tokens"] < written < 1.1 * found["tokens"]


def test_a_run_that_makes_nothing_faster_is_never_repaid(monkeypatch):
    monkeypatch.setitem(speeds.TOKENS_PER_SECOND, "fp8", (1e6, 1e6))
    assert budget.payback(1.0, 10**9).tokens is None


@pytest.mark.parametrize(
    ("flags", "batch"), [("--gpus 8", 8), ("--gpus 3", 6), ("--gpus 8 --batch-size 16", 16)]
)
def test_the_batch_is_chosen_to_suit_the_gpus(command, flags, batch):
    assert run_json(*command, *flags.split())["batch_size"] == batch
