import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from maskllm.config.export import FormatOptions
from maskllm.errors import UserError
from maskllm.exports.pack import pack_model
from maskllm.masks import Mask
from maskllm.model.layers import prunable_layers
from maskllm.model.patterns import Pattern
from maskllm.model.weight_format import FP8, FP8_DYNAMIC, INT4, PACKED, round_activations
from maskllm.packed import SparseLinear, format_name, is_packed, unpack_model
from maskllm.packed.layer import DenseLinear
from support.models import FAMILIES, tiny_model
from support.packed import as_vllm_rounds
from support.sparse import random_mask

FIXTURE = Path(__file__).parents[2] / "fixtures" / "packed-v1"
IDS = torch.arange(3, 15)[None]


def export(folder, model, keep_dense=(), format=PACKED, **settings):
    """Write a packed export, and return the masked dense model that it must equal, with the notices."""
    mask = random_mask(model, keep_dense)
    packed = copy.deepcopy(model)
    notices = pack_model(packed, mask, FormatOptions(format=format.name, **settings))
    packed.save_pretrained(folder, max_shard_size="100KB")
    mask.apply(model)
    return model, " ".join(notices)


def packed_leaves(model):
    return {name.rpartition(".")[2] for name, m in model.named_modules() if isinstance(m, SparseLinear)}


@pytest.mark.parametrize("family", FAMILIES)
def test_an_export_equals_the_masked_model_and_unpacks_to_it(family, tmp_path):
    masked, _ = export(tmp_path, tiny_model(family))
    model, info = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert is_packed(model.config) and packed_leaves(model)
    torch.testing.assert_close(model(IDS).logits, masked(IDS).logits)
    unpack_model(model)
    assert not is_packed(model.config) and not packed_leaves(model)
    torch.testing.assert_close(model.state_dict(), masked.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "changes", "keep_dense", "packed", "notice"),
    [
        ("llama", {}, ("k_proj", "up_proj"), {"o_proj", "down_proj"}, "fuse q_proj, k_proj, v_proj"),
        ("phi3", {"intermediate_size": 36}, (), {"qkv_proj", "o_proj", "gate_up_proj"}, "multiple of 8"),
        (
            "mixtral",
            {},
            ("down_proj",),
            {"q_proj", "k_proj", "v_proj", "o_proj"},
            "fuse gate_up_proj, down_proj",
        ),
    ],
)
def test_layers_that_engines_cannot_take_stay_dense(family, changes, keep_dense, packed, notice, tmp_path):
    masked, notices = export(tmp_path, tiny_model(family, **changes), keep_dense)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert packed_leaves(model) == packed and notice in notices
    torch.testing.assert_close(model(IDS).logits, masked(IDS).logits)


def test_a_model_that_has_run_and_changed_dtype_saves_the_same_tensors(tmp_path):
    masked, _ = export(tmp_path, tiny_model(dtype=torch.bfloat16))
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    with torch.inference_mode():
        torch.testing.assert_close(model(IDS).logits, masked.float()(IDS).logits)
    model.load_state_dict(model.state_dict())
    first = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(model.to(torch.bfloat16).state_dict(), first.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
@pytest.mark.parametrize("format", [FP8, FP8_DYNAMIC, INT4], ids=lambda format: format.name)
def test_a_format_rounds_the_packed_layers_and_nothing_else(family, format, tmp_path):
    masked, _ = export(tmp_path, tiny_model(family, dtype=torch.bfloat16), format=format)
    for layer in prunable_layers(masked.float()):
        weight = layer.inputs_last(layer.weight.data)
        weight.copy_(format.round(weight))
        if format.rounds_activations:
            layer.module.register_forward_pre_hook(lambda _, inputs: round_activations(inputs[0]))
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert format_name(model.config) == format.name
    saved = copy.deepcopy(model.state_dict())
    torch.testing.assert_close(model(IDS).logits, masked(IDS).logits)
    torch.testing.assert_close(model.to(torch.half).to(torch.float).state_dict(), saved, rtol=0, atol=1e-7)
    unpack_model(model)
    torch.testing.assert_close(model.state_dict(), masked.state_dict(), rtol=0, atol=1e-7)


@pytest.mark.parametrize("tied", [False, True])
def test_the_head_is_rounded_unless_the_embeddings_share_it(tied, tmp_path):
    masked, notices = export(tmp_path, tiny_model(tie_word_embeddings=tied), fp8_head=True)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert ("head is not rounded" in notices) == tied != isinstance(model.lm_head, DenseLinear)
    if not tied:
        masked.lm_head.weight.data = FP8.round(masked.lm_head.weight.data)
        masked.lm_head.register_forward_pre_hook(lambda _, inputs: as_vllm_rounds(inputs[0]))
    torch.testing.assert_close(model(IDS).logits, masked(IDS).logits)
    assert packed_leaves(AutoModel.from_pretrained(tmp_path))


def test_without_maskllm_transformers_raises_even_after_saving_again(tmp_path, monkeypatch):
    AutoModelForCausalLM.from_pretrained(FIXTURE).save_pretrained(tmp_path)
    monkeypatch.delitem(AUTO_QUANTIZATION_CONFIG_MAPPING, "maskllm")
    with pytest.raises(RuntimeError, match="mismatch"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_the_base_model_loads_too(tmp_path):
    masked, _ = export(tmp_path, tiny_model())
    hidden = AutoModel.from_pretrained(tmp_path)(IDS).last_hidden_state
    torch.testing.assert_close(hidden, masked.model(IDS).last_hidden_state)


def test_other_patterns_are_refused():
    with pytest.raises(UserError, match="this one is 4:8"):
        pack_model(tiny_model(), Mask(Pattern(4, 8), "random", "tiny"))


@pytest.mark.parametrize("name", ["packed-v1", "packed-v1-fp8", "packed-v2-fp8-dynamic", "packed-v2-int4"])
def test_every_stored_version_still_opens(name):
    model = AutoModelForCausalLM.from_pretrained(FIXTURE.with_name(name))
    expected = [[1, 2, 0, 0, 5, 0, 7, 0], [9, 0, 0, 12, 0, 14, 15, 0]]
    if "int4" in name:  # steps of 7/8 and of 15/8
        expected = [[0.875, 1.75, 0, 0, 5.25, 0, 7, 0], [9.375, 0, 0, 11.25, 0, 13.125, 15, 0]]
    assert model.model.layers[0].mlp.down_proj.weight[:2].tolist() == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4}, "version 4"),
        ({"dense": {"lm_head": "int3"}}, "int3"),
        ({"version": 2, "format": "packed-int3"}, "packed-int3"),
        ({"modules": None}, "no modules"),
        ({"modules": ["model"]}, "no such"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused(change, message, tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= change
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("part", ["values", "meta"])
@pytest.mark.parametrize("damage", ["cut", "missing"])
def test_a_damaged_layer_is_refused(part, damage, tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "model")
    tensors = load_file(FIXTURE / "model.safetensors")
    name = f"model.layers.0.mlp.down_proj.{part}"
    tensor = tensors.pop(name)
    save_file(tensors | ({name: tensor[1:]} if damage == "cut" else {}), folder / "model.safetensors")
    with pytest.raises(UserError, match=r"down_proj .* damaged"):
        AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "format"), [("qwen2", FP8), ("qwen2", INT4), ("gpt2", PACKED)])
def test_on_a_gpu_it_runs_the_kernels_compiles_and_saves_the_same_tensors(family, format, tmp_path):
    export(tmp_path, tiny_model(family, dtype=torch.float16), format=format)
    unpack_model(masked := AutoModelForCausalLM.from_pretrained(tmp_path))
    on_cpu = AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = masked.cuda()(IDS.cuda()).logits
    for model in (
        copy.deepcopy(on_cpu).cuda(),
        AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cuda"),
    ):
        assert all(m.layout == "tiles" for m in model.modules() if isinstance(m, SparseLinear))
        torch.testing.assert_close(model(IDS.cuda()).logits, expected, rtol=0, atol=5e-3)
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")(IDS.cuda(), use_cache=False)
    torch.testing.assert_close(compiled.logits, expected, rtol=0, atol=5e-3)
    torch.testing.assert_close(model.cpu().state_dict(), on_cpu.state_dict(), rtol=0, atol=0)
