import pytest
import torch
import transformers

from maskllm.inference.engines import typical_cache_bytes
from maskllm.pipeline import payback
from maskllm.report import speeds
from support.architectures import tiny_architecture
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


def test_generating_takes_the_benchmark_s_time_for_each_token_and_reads_its_cache(command):
    found = run_json(*command, "--steps", 20_000)
    cache = 512 * 128 * 1024  # Llama-3-8B keeps 128 KiB a token
    seconds = 1 / speeds.TOKENS_PER_SECOND["dense"][-1] + cache / speeds.BYTES_A_SECOND
    assert found["tokens"] < found["generation_hours"] * 3600 / seconds < 1.1 * found["tokens"]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"num_key_value_heads": 1}),
        ("gpt2", {"n_positions": 512}),
        (
            "gemma4_text",
            {"num_kv_shared_layers": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
        ),
    ],
)
def test_the_cache_is_as_large_as_the_one_that_transformers_fills(name, changes):
    model, cache = tiny_architecture(name, **changes), transformers.DynamicCache()
    model(torch.ones(1, 512, dtype=torch.long), past_key_values=cache)
    assert typical_cache_bytes(model.config, 4) == sum(x.keys.nbytes + x.values.nbytes for x in cache.layers)


def test_a_run_that_makes_nothing_faster_is_never_repaid(monkeypatch):
    monkeypatch.setitem(speeds.TOKENS_PER_SECOND, "fp8", (1e6, 1e6))
    assert payback.payback(1.0, 10**9).tokens is None


@pytest.mark.parametrize(
    ("flags", "batch"), [("--gpus 8", 8), ("--gpus 3", 6), ("--gpus 8 --batch-size 16", 16)]
)
def test_the_batch_is_chosen_to_suit_the_gpus(command, flags, batch):
    assert run_json(*command, *flags.split())["batch_size"] == batch
