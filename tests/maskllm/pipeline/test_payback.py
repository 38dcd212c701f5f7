import pytest
import torch
import transformers

from maskllm.model.attention_sizes import cached_values
from maskllm.pipeline import payback
from maskllm.report import speeds
from support.architectures import tiny_architecture
from support.cli import run_cli, run_json

DECODING = "--prompt-tokens", 1, "--reply-tokens", 558  # the mean context is that of the speed benchmark


@pytest.fixture
def command(tmp_path):
    """Llama-3-8B, the model of the speed benchmark."""
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    transformers.LlamaConfig(dtype="bfloat16", **sizes).save_pretrained(tmp_path)
    return ("plan", "--model", tmp_path)


def test_the_run_is_repaid_when_the_time_saved_equals_its_hours(command):
    found = run_json(*command, "--gpu-price", 2.5, "--format", "packed-fp8-dynamic", *DECODING)
    assert found["cost"] == pytest.approx(2.5 * found["h100_hours"])
    # Dense FP8 was timed at 13,900 tokens a second on an H200. A step with a new request waits for Python.
    python = speeds.HOST_STEP_SECONDS + 64 * speeds.HOST_REQUEST_SECONDS + 32 * speeds.PIECEWISE_SECONDS[0]
    decoding = (557 / 558) ** 64
    step = decoding * 64 / 13_900 + (1 - decoding) * python
    saved = found["payback_tokens"] / 64 * step * (1 - 1 / found["speedup"]) / 3600
    assert saved == pytest.approx(found["h100_hours"], rel=0.03)
    assert found["disk"] > found["host_memory"] > 2 * 16e9
    out = run_cli(*command, "--gpu-price", 2.5, "--format", "packed")[1]
    assert all(
        words in out for words in ("Time on H100", "Disk", "Host memory", "| never", "which is slower")
    )


def test_every_format_and_length_of_run_is_repaid_at_the_same_dense_rate(command):
    def dense_tokens_an_hour(format, steps):
        found = run_json(*command, "--format", format, "--steps", steps, *DECODING)
        return found["payback_tokens"] * (1 - 1 / found["speedup"]) / found["h100_hours"]

    rate = dense_tokens_an_hour("packed-fp8-dynamic", 1000)
    assert dense_tokens_an_hour("packed-int4", 7000) == pytest.approx(rate, rel=1e-3)


def test_generating_takes_longer_than_reading_the_weights_and_the_cache(command):
    found = run_json(*command, "--steps", 20_000)
    least = found["tokens"] * (15e9 / 64 + (64 << 20)) / speeds.BYTES_A_SECOND / 3600
    assert least < found["generation_hours"] < 2 * least


def test_a_tiny_model_generates_no_faster_than_the_engine_can():
    assert payback.generation_hours(360_000_000, tiny_architecture("llama")) == pytest.approx(1)


def test_the_speed_follows_what_is_pruned_and_the_requests(command):
    def speedup(*flags):
        return run_json(*command, "--format", "packed-fp8-dynamic", *flags)["speedup"]

    whole, one = speedup(), speedup("--prune-only", "layers.0.mlp.down_proj")
    assert whole > speedup("--keep-dense", "down_proj") > one and 1 < one < 1.01
    assert speedup(*DECODING) > 1.1  # timed at 1.14
    assert 1.1 < speedup("--prompt-tokens", 800) < speedup("--prompt-tokens", 4096, "--reply-tokens", 16)
    assert speedup("--prompt-tokens", 20, "--reply-tokens", 30) < 1  # most steps wait for Python
    assert speedup("--prune-only", "down_proj", "--dense-layers", "keep") < 0.95
    alone = [
        run_json(*command, *head, "--format", "packed-int4")["speedups"]["1"] for head in ([], ["--fp8-head"])
    ]
    assert alone[0] < alone[1]  # the head then takes less of both sides' time
    assert 1 < speedup("--prompt-tokens", 32_000, "--reply-tokens", 4000) < 1.05
    assert speedup("--keep-dense", "q_proj") == speedup("--keep-dense", "q_proj", "k_proj", "v_proj")
    other = run_json(*command, "--pattern", "4:8")
    assert (other["format"], other["payback_tokens"]) == ("hf", None) and other["speedup"] < 0.9


def test_a_small_model_is_told_that_it_gains_nothing(tmp_path):
    sizes = {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    }
    transformers.LlamaConfig(**sizes).save_pretrained(tmp_path)
    out = run_cli("plan", "--model", tmp_path)[1]
    assert all(words in out for words in ("which is slower", "serve dense FP8", speeds.GPU, "prompts of 256"))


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
    assert 512 * 4 * cached_values(model.config) == sum(x.keys.nbytes + x.values.nbytes for x in cache.layers)


@pytest.mark.parametrize(
    ("flags", "batch"), [("--gpus 8", 8), ("--gpus 3", 6), ("--gpus 8 --batch-size 16", 16)]
)
def test_the_batch_is_chosen_to_suit_the_gpus(command, flags, batch):
    assert run_json(*command, *flags.split())["batch_size"] == batch
