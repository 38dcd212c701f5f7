import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from maskllm.config.export import FormatOptions
from maskllm.model.layers import prunable_layers
from maskllm.model.loading import empty_model
from maskllm.report import speeds
from maskllm.report.speeds import Estimate, Load, Product
from support.architectures import tiny_architecture


@pytest.mark.parametrize(("name", "calls"), [("llama", 4), ("gpt2", 4), ("qwen3_moe", 3), ("granitemoe", 3)])
def test_the_products_are_those_that_torch_counts(name, calls):
    model = tiny_architecture(name)
    model.set_experts_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(1, 1, dtype=torch.long))
    counted = {name.partition(".")[2]: sum(each.values()) for name, each in counter.get_flop_counts().items()}
    modules = {layer.name.rpartition(".")[0] for layer in prunable_layers(model)}
    estimate = Estimate(model, Load(), FormatOptions())
    products = estimate.products("fp8")
    assert sum(2 * x.weights * x.share for x in products.elements()) == sum(map(counted.get, modules))
    assert products.total() == calls * estimate.blocks


def missed(reason):
    return pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True)


TOO_HIGH = missed("the estimate is 11 % too high; the timing may have waited for Python")
TOO_LOW = missed("the estimate is 17 % too low; it expects this load to wait for Python")
LLAMA_TIMINGS = {
    "fp8": (300, 13_900, 57_763),
    "int4": (313, 13_094, 39_513),
    "packed-fp8-dynamic": (395, 15_886, 76_439),
    "packed-int4": (388, 16_075, 52_274),
}


@pytest.mark.parametrize("phase", range(3), ids=["batch 1", "batch 64", "prefill"])
@pytest.mark.parametrize("format", LLAMA_TIMINGS)
def test_it_gives_back_the_tokens_a_second_that_it_was_fitted_to(request, format, phase):
    """Llama-3-8B on an H200: decoding at batch 1 and 64, and one long prompt."""
    if (format, phase) == ("packed-int4", 0):
        request.applymarker(TOO_HIGH)
    model = empty_model(
        transformers.LlamaConfig(intermediate_size=14336, num_key_value_heads=8, vocab_size=128256)
    )
    decoding, reading = (Estimate(model, load, FormatOptions()) for load in (Load(256, 48), Load(4096, 1)))
    products = decoding.products(format, prunable_layers(model))
    found = [batch / decoding.step_seconds(products, batch) for batch in (1, 64)]
    found.append(4096 / reading.step_seconds(products, 1, 1))
    assert found[phase] == pytest.approx(LLAMA_TIMINGS[format][phase], rel=0.06)


def shapes(hidden, wide, blocks, heads, key_heads, vocabulary):
    sizes = {"hidden_size": hidden, "intermediate_size": wide, "num_hidden_layers": blocks, "head_dim": 128}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": key_heads, "vocab_size": vocabulary}
    return transformers.MistralConfig(**sizes, sliding_window=None)


def rates(config, format, load, batch):
    """Of dense FP8, and of the format."""
    estimate = Estimate(model := empty_model(config), Load(*load), FormatOptions())
    sides = (estimate.products(each, prunable_layers(model)) for each in ("fp8", format))
    return [1 / estimate.token_seconds(side, batch) for side in sides]


LLAMA_3B = shapes(3072, 8192, 28, 24, 8, 128256)
QWEN3_4B = shapes(2560, 9728, 36, 32, 8, 151936)
QWEN_7B = shapes(3584, 18944, 28, 28, 4, 152064)
NEMO_12B = shapes(5120, 14336, 40, 32, 8, 131072)
QWEN_14B = shapes(5120, 13824, 48, 40, 8, 152064)
MISTRAL_24B = shapes(5120, 32768, 40, 32, 8, 131072)
QWEN3_30B = transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128)


@pytest.mark.parametrize(
    ("config", "format", "load", "batch", "timed"),
    [
        (QWEN3_4B, "packed-fp8-dynamic", (1000, 64), 1, (338, 434)),
        (QWEN3_4B, "packed-fp8-dynamic", (1000, 64), 16, (2637, 3260)),
        (QWEN3_4B, "packed-fp8-dynamic", (1000, 64), 64, (3991, 4859)),
        (QWEN_14B, "packed-fp8-dynamic", (256, 32), 1, (163, 225)),
        (QWEN_14B, "packed-fp8-dynamic", (256, 32), 64, (2703, 3868)),
        (QWEN_7B, "packed-int4", (68, 96), 1, (299, 478)),
        (QWEN_7B, "packed-int4", (68, 96), 64, (11_185, 10_000)),
    ],
)
def test_it_gives_back_the_rates_with_prompts_arriving_that_it_was_fitted_to(
    config, format, load, batch, timed
):
    dense, ours = rates(config, format, load, batch)
    assert (dense, ours, ours / dense) == pytest.approx((*timed, timed[1] / timed[0]), rel=0.1)


@pytest.mark.parametrize(
    ("config", "format", "load", "batch", "timed"),
    [
        (LLAMA_3B, "packed-fp8-dynamic", (1500, 50), 1, (428, 512)),
        (LLAMA_3B, "packed-fp8-dynamic", (1500, 50), 16, (2630, 3036)),
        (NEMO_12B, "packed-int4", (128, 128), 1, (207, 327)),
        pytest.param(NEMO_12B, "packed-int4", (128, 128), 64, (7950, 9458), marks=TOO_LOW),
        (QWEN3_30B, "packed-fp8-dynamic", (256, 64), 1, (279, 345)),
        (QWEN3_30B, "packed-fp8-dynamic", (256, 64), 64, (3931, 5073)),
    ],
)
def test_the_speedup_holds_for_loads_that_it_was_not_fitted_to(config, format, load, batch, timed):
    dense, ours = rates(config, format, load, batch)
    assert ours / dense == pytest.approx(timed[1] / timed[0], rel=0.1)


@pytest.mark.parametrize(
    ("config", "format", "load", "batch", "timed"),
    [
        pytest.param(LLAMA_3B, "packed-fp8-dynamic", (1006, 100), 1, 0.99, marks=TOO_HIGH),
        (LLAMA_3B, "packed-fp8-dynamic", (1006, 100), 64, 1.20),
        (NEMO_12B, "packed-int4", (324, 64), 1, 1.56),
        (NEMO_12B, "packed-int4", (324, 64), 64, 0.98),
        (MISTRAL_24B, "packed-fp8-dynamic", (18, 34), 1, 1.45),
        (MISTRAL_24B, "packed-fp8-dynamic", (18, 34), 64, 1.54),
    ],
)
def test_the_gpus_part_holds_for_models_that_it_was_not_fitted_to(
    monkeypatch, config, format, load, batch, timed
):
    monkeypatch.setattr(speeds, "PIECEWISE_SECONDS", (0, 0))  # these were timed with one graph for a step
    dense, ours = rates(config, format, load, batch)
    assert ours / dense == pytest.approx(timed, rel=0.1)


@pytest.mark.parametrize(
    ("weights", "share", "timed"),
    [
        (128 * 3 * 768 * 2048, 1 / 16, [1.47, 1.61, 1.74, 1.77, 1.72, 1.58]),
        (8 * 3 * 4096 * 14336, 1 / 4, [1.82, 1.72, 1.74, 1.77, 1.58, 1.66]),
    ],
    ids=["qwen3", "mixtral"],
)
def test_it_gives_back_the_speedups_of_a_layer_of_experts(weights, share, timed):
    dense, ours = (Product(format, weights, share) for format in ("fp8", "packed-fp8-dynamic"))
    found = [dense.seconds(tokens) / ours.seconds(tokens) for tokens in (1, 16, 64, 256, 512, 4096)]
    assert found == pytest.approx(timed, rel=0.12)


def test_more_tokens_read_more_experts_until_all_are_read():
    experts, whole = Product("fp8", 10**9, 1 / 16), Product("fp8", 10**9)
    assert experts.seconds(1) < experts.seconds(4) < whole.seconds(1) / 2 < experts.seconds(128)
    assert experts.seconds(256) < 1.05 * experts.seconds(128)


def test_a_sliding_window_bounds_what_attention_reads():
    def step(window, context):
        estimate = Estimate(
            tiny_architecture("mistral", sliding_window=window), Load(context, 2), FormatOptions()
        )
        return estimate.step_seconds(estimate.products("fp8"), 64)

    assert step(1001, 50_000) == step(None, 1000) < step(None, 50_000)


@pytest.mark.parametrize(
    ("prompts", "tokens"),
    [([[1, 2, 3, 4, 5], [1, 2, 9, 9, 9, 9, 9]], 4), ([[1, 2, 3]] * 2, 3), ([[1, 2, 3], [2, 2, 3]], 3)],
)
def test_an_opening_that_all_prompts_share_is_not_counted(prompts, tokens):
    assert Load.of(prompts, [10, 20]) == (tokens, 15)
