import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM

from maskllm.errors import UserError
from maskllm.masks import Mask
from maskllm.packed import SparseLinear, is_fp8, is_packed, pack_model, unpack_model
from maskllm.patterns import Pattern
from support.models import FAMILIES, tiny_model
from support.sparse import random_mask

FIXTURE = Path(__file__).parents[2] / "fixtures" / "packed-v1"
IDS = torch.arange(3, 15)[None]


def export(folder, model, keep_dense=(), fp8=False):
    """Write a packed export, and return the masked dense model that it must equal, with the notices."""
    mask = random_mask(model, keep_dense)
    packed = copy.deepcopy(model)
    notices = pack_model(packed, mask, fp8)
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
        ("mixtral", {}, (), {"q_proj", "k_proj", "v_proj", "o_proj"}, "experts"),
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
def test_fp8_rounds_the_kept_values_and_nothing_else(family, tmp_path):
    masked, _ = export(tmp_path, tiny_model(family, dtype=torch.bfloat16), fp8=True)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert is_fp8(model.config)
    saved, logits = copy.deepcopy(model.state_dict()), model(IDS).logits
    assert {saved[name].dtype for name in saved if name.endswith(".values")} == {torch.uint8}
    torch.testing.assert_close(model.to(torch.half).to(torch.float).state_dict(), saved, rtol=0, atol=1e-7)
    unpack_model(model)
    torch.testing.assert_close(model.state_dict(), masked.float().state_dict(), rtol=2**-4, atol=1e-6)
    torch.testing.assert_close(model(IDS).logits, logits)


def test_the_base_model_loads_too(tmp_path):
    masked, _ = export(tmp_path, tiny_model())
    hidden = AutoModel.from_pretrained(tmp_path)(IDS).last_hidden_state
    torch.testing.assert_close(hidden, masked.model(IDS).last_hidden_state)


def test_other_patterns_are_refused():
    with pytest.raises(UserError, match="this one is 4:8"):
        pack_model(tiny_model(), Mask(Pattern(4, 8), "random", "tiny"))


@pytest.mark.parametrize("name", ["packed-v1", "packed-v1-fp8"])
def test_version_1_still_opens(name):
    model = AutoModelForCausalLM.from_pretrained(FIXTURE.with_name(name))
    assert model.model.layers[0].mlp.down_proj.weight[:2].tolist() == [
        [1, 2, 0, 0, 5, 0, 7, 0],
        [9, 0, 0, 12, 0, 14, 15, 0],
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 2}, "version 2"), ({"modules": None}, "no modules"), ({"modules": ["model"]}, "no such")],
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
@pytest.mark.parametrize(("family", "fp8"), [("qwen2", False), ("qwen2", True), ("gpt2", False)])
def test_on_a_gpu_it_runs_the_kernels_compiles_and_saves_the_same_tensors(family, fp8, tmp_path):
    export(tmp_path, tiny_model(family, dtype=torch.float16), fp8=fp8)
    unpack_model(masked := AutoModelForCausalLM.from_pretrained(tmp_path))
    on_cpu = AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = masked.cuda()(IDS.cuda()).logits
    for model in (
        copy.deepcopy(on_cpu).cuda(),
        AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cuda"),
    ):
        assert all(m.values.dim() == 4 for m in model.modules() if isinstance(m, SparseLinear))
        torch.testing.assert_close(model(IDS.cuda()).logits, expected, rtol=0, atol=5e-3)
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")(IDS.cuda(), use_cache=False)
    torch.testing.assert_close(compiled.logits, expected, rtol=0, atol=5e-3)
    torch.testing.assert_close(model.cpu().state_dict(), on_cpu.state_dict(), rtol=0, atol=0)
