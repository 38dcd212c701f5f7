"""Packed experts, and the layers that stay dense, in transformers."""

import copy
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from maskllm.config.export import FormatOptions
from maskllm.errors import UserError
from maskllm.evaluation.rounding import export_rounding, rounded
from maskllm.exports.pack import choices_to_score
from maskllm.exports.write import export_model
from maskllm.model import host
from maskllm.model.layers import prunable_layers
from maskllm.packed import unpack_model
from maskllm.packed.layer import PackedLayer
from maskllm.report.page import save_report
from maskllm.report.run import RunReport
from support.cli import run_json
from support.models import save_tiny_model, tiny_model, tiny_tokenizer
from support.packed import plain_twin, tiny_mixture
from support.sparse import random_mask

FIXTURE = Path(__file__).parents[2] / "fixtures" / "packed-v3"
IDS = torch.arange(3, 35)[None]
# The family, the format, what is kept dense, the layers that are then not stored sparse, and their format.
CASES = [
    ("mixtral", "packed", (), (), None),
    ("mixtral", "packed-fp8-dynamic", ["layers.1"], ["layers.1."], None),
    ("qwen3_moe", "packed-int4", ["k_proj"], ["q_proj", "k_proj", "v_proj"], None),
    ("qwen3_moe", "packed-fp8", ["self_attn"], ["self_attn"], "keep"),
    ("granitemoe", "packed-fp8-dynamic", ["self_attn"], ["self_attn"], "int4"),
    ("granitemoe", "packed", ["layers.0.*.down_proj"], ["layers.0.block"], "int4"),
]


def exported(folder, family, format, keep_dense, dense, dense_layers, dtype=torch.float32):
    """Export a model from its family's own files. Returns it masked, its mask and its twin."""
    tiny_mixture(family, dtype).save_pretrained(folder / "dense")
    model = AutoModelForCausalLM.from_pretrained(folder / "dense").requires_grad_(False)
    mask = random_mask(model, keep_dense)
    masked, twin = (plain_twin(model, mask, *x) for x in (["packed"], [format, dense, dense_layers or "fp8"]))
    export_model(model, tiny_tokenizer(), mask, folder / "packed", format, dense_layers=dense_layers)
    return masked, mask, twin


def assert_alike(model, twin):
    """An activation that lies between two FP8 values may go either way, which moves a few logits."""
    found, expected = model(IDS).logits, twin(IDS).logits
    assert (found - expected).abs().median() < 1e-5 and (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case[:2])))
def test_the_export_and_the_verdict_compute_what_the_plain_rounded_model_does(case, tmp_path):
    masked, mask, twin = exported(tmp_path, *case)
    model, info = AutoModelForCausalLM.from_pretrained(tmp_path / "packed", output_loading_info=True)
    assert not any(info.values())
    left = [name for name, x in model.model.layers.named_parameters() if x.ndim > 1 and "_proj" in name]
    assert bool(left) == (case[4] == "keep")
    assert_alike(model, twin)

    before = copy.deepcopy(masked.state_dict())
    choice = choices_to_score(masked, mask, FormatOptions(format=case[1], dense_layers=case[4]))[0]
    with rounded(*export_rounding(choice)):
        assert_alike(masked, twin)
    torch.testing.assert_close(masked.state_dict(), before, rtol=0, atol=0)

    model.save_pretrained(tmp_path / "again")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "again")
    unpack_model(again, rounding_inputs=True)
    torch.testing.assert_close(again.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert_alike(again, twin)


@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_an_export_is_inspected_and_goes_back_to_its_familys_own_files(family, tmp_path):
    *_, twin = exported(tmp_path, family, "packed-int4", ["self_attn"], ["self_attn"], "int4")
    facts = run_json("inspect", tmp_path / "packed")
    assert (facts["pattern"], facts["pruned_layers"], facts["dense_layers"]) == ("2:4", 4, 8)
    run_json("export", "--model", tmp_path / "packed", "--format", "packed", "--out", tmp_path / "wide")
    run_json("export", "--model", tmp_path / "wide", "--format", "hf", "--out", tmp_path / "hf")
    twin.save_pretrained(tmp_path / "twin")
    found, expected = (load_file(tmp_path / name / "model.safetensors") for name in ("hf", "twin"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_with_no_room_in_memory_the_same_files_are_written_from_scratch_files(tmp_path, monkeypatch):
    for name in "roomy", "tight":
        model = tiny_mixture("qwen3_moe")
        export_model(model, tiny_tokenizer(), random_mask(model, ["k_proj"]), tmp_path / name, "packed-int4")
        assert {bool(x.untyped_storage().filename) for x in model.model.layers.buffers()} == {name == "tight"}
        monkeypatch.setattr(host, "free_bytes", lambda: 0)
        monkeypatch.setattr("maskllm.exports.pack.CPU_VALUES", 5000)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert len({file.read_bytes() for file in tmp_path.glob("*/model.safetensors")}) == 1
    unpack_model(model)
    assert all(layer.weight.untyped_storage().filename for layer in prunable_layers(model))


@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_without_maskllm_transformers_raises_though_only_experts_are_packed(family, tmp_path, monkeypatch):
    exported(tmp_path, family, "packed", ["self_attn"], (), None)
    monkeypatch.delitem(AUTO_QUANTIZATION_CONFIG_MAPPING, "maskllm")
    with pytest.raises(RuntimeError, match=r"mismatch|conversion"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "packed")


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("olmoe", {"num_experts": 4}, "olmoe .* only the experts of"),
        ("mixtral", {"hidden_act": "gelu"}, "gelu"),
    ],
)
def test_other_experts_are_refused_by_name_unless_they_are_to_be_kept(family, changes, cause, tmp_path):
    model = tiny_mixture(family, **changes)
    before, mask = copy.deepcopy(model.state_dict()), random_mask(model)
    with pytest.raises(UserError, match=cause):
        export_model(model, tiny_tokenizer(), mask, tmp_path, "packed-fp8")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    notices = export_model(model, tiny_tokenizer(), mask, tmp_path, "packed-fp8", dense_layers="keep")
    assert "Stored dense, with zeros" in notices[0] and "experts" in notices[0]


def test_the_stored_version_opens():
    model = AutoModelForCausalLM.from_pretrained(FIXTURE)
    formats = {
        name.rpartition(".")[2]: x.format.name
        for name, x in model.named_modules()
        if isinstance(x, PackedLayer)
    }
    assert formats == {"experts": "packed-int4", "lm_head": "fp8"} | {f"{x}_proj": "int4" for x in "qkvo"}
    unpack_model(model)
    block, row = model.model.layers[0], [-8, 2, 0, 0, 5, 0, 7, 0]
    assert block.mlp.experts.gate_up_proj[1, 9].tolist() == block.mlp.experts.down_proj[1, 2].tolist() == row
    assert block.self_attn.o_proj.weight[3].tolist() == model.lm_head.weight[3].tolist() == [*range(-8, 0)]


@pytest.mark.parametrize(
    "part", ["gate_up_values", "down_values", "down_meta", "gate_up_scale", "o_proj.scale"]
)
def test_a_missing_tensor_is_refused(part, tmp_path):
    file = shutil.copytree(FIXTURE, tmp_path / "model") / "model.safetensors"
    save_file({k: x for k, x in load_file(FIXTURE / file.name).items() if not k.endswith(part)}, file)
    with pytest.raises(UserError, match="damaged"):
        AutoModelForCausalLM.from_pretrained(file.parent)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case[:2])))
def test_on_a_gpu_each_layer_runs_its_kernel_and_saves_the_same_tensors(case, tmp_path):
    *_, twin = exported(tmp_path, *case, dtype=torch.bfloat16)
    on_cpu = AutoModelForCausalLM.from_pretrained(tmp_path / "packed")
    model, twin = AutoModelForCausalLM.from_pretrained(tmp_path / "packed", device_map="cuda"), twin.cuda()

    def compare(name, layer, inputs, found):  # layer by layer, since routing would magnify a last bit
        expected = twin.get_submodule(name)(*inputs).float()
        assert (found - expected).norm() < 0.02 * expected.norm(), name
        assert "tiles" in layer.layout or not layer.format.sparse

    for name, layer in model.named_modules():
        if isinstance(layer, PackedLayer):
            layer.register_forward_hook(lambda *call, name=name: compare(name, *call))
    with torch.no_grad():
        model(IDS.cuda())
    torch.testing.assert_close(model.cpu().state_dict(), on_cpu.state_dict(), rtol=0, atol=0)


def test_a_runs_pass_does_not_go_to_an_export_that_rounds_more_layers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = RunReport.load(FIXTURE.with_name("report-v3"))
    save_report(replace(report, decision=(passed := replace(report.decision, outcome="pass"))), Path("run"))
    save_tiny_model("dense")
    random_mask(tiny_model(), ["o_proj"]).save("run/mask.safetensors")
    for dense in "keep", "fp8":
        flags = "--format", "packed", "--dense-layers", dense, "--out", dense
        run_json("export", "--model", "dense", "--mask", "run", *flags)
        card = Path(dense, "README.md").read_text()
        assert (passed.headline in card) == ("`This model`" in card) == (dense == "keep")
