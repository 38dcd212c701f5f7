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


@pytest.fixture
def round_speeds(monkeypatch):
    """A million tokens take 200 s dense, 100 s in FP8 and 80 s in the best packed format. int4 is no peer."""
    rates = {"dense": 5000, "fp8": 10_000, "int4": 50_000, "packed": 11_000, "packed-int4": 12_500}
    monkeypatch.setattr(speeds, "TOKENS_PER_SECOND", {name: (1, rate) for name, rate in rates.items()})
    monkeypatch.setattr(speeds, "BYTES_A_SECOND", 640 << 30)


def test_a_gpu_hour_is_repaid_by_180_million_tokens_if_each_million_saves_20_seconds(command, round_speeds):
    found = run_json(*command, "--gpu-price", 2.5)
    assert found["cost"] == pytest.approx(2.5 * found["h100_hours"])
    assert found["payback_format"] == "packed-int4"
    assert found["payback_tokens"] / found["h100_hours"] == pytest.approx(180e6, rel=1e-3)
    assert payback.payback(1, 750_000_000).tokens == pytest.approx(1800e6)  # a tenth of the model
    assert found["disk"] > found["host_memory"] > 2 * 16e9
    out = run_cli(*command, "--gpu-price", 2.5)[1]
    assert all(words in out for words in ("Time on H100", "Repaid against dense FP8", "Disk", "Host memory"))
    assert "packed-int4 is 1.25 times as fast" in out


def test_generating_takes_the_benchmark_s_time_for_each_token_and_reads_its_cache(command, round_speeds):
    # 512 tokens of Llama-3-8B's cache are 64 MiB, read in 98 s a million times. With the 200 s of the
    # weights, an hour writes 12.1 million tokens. Up to a tenth more than the run's are held out.
    found = run_json(*command, "--steps", 20_000)
    assert found["tokens"] < found["generation_hours"] * 12.1e6 < 1.1 * found["tokens"]


def test_a_tiny_model_generates_no_faster_than_the_engine_can():
    assert payback.generation_hours(360_000_000, weights=1000, cache_bytes=0) == pytest.approx(1)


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
