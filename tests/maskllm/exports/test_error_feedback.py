import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from maskllm.config.export import FormatOptions
from maskllm.data import token_samples
from maskllm.exports.error_feedback import DAMPING, Calibration, round_matrix, round_with_feedback
from maskllm.model.weight_format import FP8, INT4
from maskllm.packed.choice import LayerFormats, choose
from support.cli import run_json
from support.models import save_tiny_model, tiny_model
from support.sparse import random_keep, random_mask


def problem(inputs):
    torch.manual_seed(0)
    x = torch.randn(2000, 20) @ torch.randn(20, inputs) + torch.randn(2000, inputs)
    keep = random_keep(24, inputs)
    return torch.randn(24, inputs) * keep, keep, x


def test_fp8_agrees_with_the_textbook_recursion():
    weight, keep, x = problem(72)
    hessian, scales, left = x.T @ x, FP8.scales(weight), weight.double()
    inverse = (hessian.double() / hessian.diagonal().mean() + DAMPING * torch.eye(72)).inverse()
    for i in range(72):
        error = left[:, i] - FP8.round(left[:, i : i + 1].float(), scales)[:, 0] * keep[:, i]
        left -= error[:, None] * inverse[i] / inverse[i, i]
        inverse -= inverse[:, i, None] * inverse[i] / inverse[i, i]
    found = round_matrix(weight, keep, hessian, FP8)
    same = (found - left).abs().amax(1) < 1e-5
    assert same.sum() >= 20 and torch.equal(found[~same], FP8.round(weight)[~same])


@pytest.mark.parametrize("format", [FP8, INT4], ids=lambda format: format.name)
def test_it_lowers_the_output_error_keeps_the_zeros_and_stays_on_the_grid(format):
    weight, keep, x = problem(200)
    found, nearest = round_matrix(weight, keep, x.T @ x, format), format.round(weight)
    assert (x @ (found - weight).T).norm() < 0.8 * (x @ (nearest - weight).T).norm()
    assert not found[~keep].any() and torch.equal(format.round(found), found)
    assert torch.equal(round_matrix(nearest, keep, x.T @ x, format), nearest)  # as after learning for it


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_export_with_text_stays_closer_to_the_sparse_model(family, text_file, tokenizer, tmp_path):
    model = tiny_model(family)
    (mask := random_mask(model)).save(tmp_path / "mask.safetensors")
    mask.apply(model)
    options = "--model", save_tiny_model(tmp_path / "dense", family), "--mask", tmp_path / "mask.safetensors"
    # The text differs between Pythons. The ratio below is 0.8 to 1.1 on one window, and 0.83 to 0.91 on 32.
    ids = torch.tensor(tokenizer.encode(text_file.read_text())[-32 * 128 :]).view(32, 128)

    def error(out, *text):
        run_json("export", *options, *text, "--format", "packed-int4", "--out", tmp_path / out)
        return (AutoModelForCausalLM.from_pretrained(tmp_path / out)(ids).logits - model(ids).logits).norm()

    assert error("fed", "--data", text_file, "--max-tokens", 6000, "--seq-len", 128) < 0.95 * error("nearest")
    assert run_json("inspect", tmp_path / "fed")["format"] == "packed-int4"


def test_layers_that_stay_dense_get_error_feedback_in_their_own_format():
    model = tiny_model(num_hidden_layers=1)
    (mask := random_mask(model, ["v_proj"])).apply(model)
    attention, samples = model.model.layers[0].self_attn, token_samples(np.arange(512) % 40, 32, None)
    x = model.model.layers[0].input_layernorm(model.model.embed_tokens.weight[:40])
    before = [attention.q_proj.weight.clone(), attention.v_proj.weight.clone()]
    formats = choose(model, mask.layers(model), FormatOptions(format="packed-fp8", dense_layers="int4"))
    round_with_feedback(model, formats, mask, Calibration(samples, torch.device("cpu")))
    for found, weight in zip([attention.q_proj.weight, attention.v_proj.weight], before, strict=True):
        assert (x @ (found - weight).T).norm() < 0.9 * (x @ (INT4.round(weight) - weight).T).norm()
        assert torch.equal(INT4.round(found), found) and not found[weight == 0].any()


def test_each_expert_is_rounded_on_the_tokens_that_are_routed_to_it():
    model, seen = tiny_model("mixtral", num_hidden_layers=1), []
    (mask := random_mask(model)).apply(model)
    layer = next(x for x in mask.layers(model) if x.attribute == "gate_up_proj")
    samples = token_samples(np.random.default_rng(0).integers(3, 512, 16 * 32), 32, None)
    with layer.module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs)):
        model(samples.batch(0, len(samples)).input_ids)
    (hidden, routed, _), before = seen[0], layer.weight.clone()
    round_with_feedback(
        model, LayerFormats(INT4, [layer], None, [], []), mask, Calibration(samples, torch.device("cpu"))
    )
    for expert, (found, weight) in enumerate(zip(layer.weight, before, strict=True)):
        x = hidden[(routed == expert).any(-1)]
        assert (x @ (found - weight).T).norm() < 0.97 * (x @ (INT4.round(weight) - weight).T).norm()
        assert torch.equal(INT4.round(found), found) and not found[weight == 0].any()
