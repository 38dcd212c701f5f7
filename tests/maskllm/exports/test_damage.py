"""A damaged copy of an export is refused by whatever reads it, and no export holds ruined numbers."""

import hashlib
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import maskllm
from maskllm import UserError
from maskllm.exports.write import export_model
from maskllm.io.export_manifest import ExportManifest, verify_export
from maskllm.model.loading import weights_source
from maskllm.packed import SparseLinear, unpack_model
from support.cli import run_cli, run_json
from support.masks import make_mask
from support.models import english, tiny_model, tiny_tokenizer

FIXTURES = Path(__file__).parents[2] / "fixtures"
SHARD = "model-00002-*"


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("exports"), tiny_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    for format in ("hf", "packed", "npz"):
        model = tiny_model()
        export_model(model, tokenizer, make_mask(model), folder / format, format, shard_size="200KB")
    return folder


def damaged(export, folder, pattern, change):
    """A copy of the export, and the name of its damaged file."""
    file = next(shutil.copytree(export, folder).glob(pattern))
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    return folder, file.name


def flip(data):
    return data[:-99] + bytes([data[-99] ^ 1]) + data[-98:]


@pytest.mark.parametrize("format", ["hf", "packed"])
@pytest.mark.parametrize(
    ("pattern", "change"),
    [
        (SHARD, flip),
        (SHARD, lambda data: data[:-1]),
        (SHARD, lambda data: b"\xff" * 6 + data[6:]),
        (SHARD, None),
        ("chat_template.jinja", None),
        ("chat_template.jinja", lambda data: b""),
        ("chat_template.jinja", lambda data: data[:-12] + bytes(12)),
        ("chat_template.jinja", lambda data: data[:-12]),
        ("tokenizer.json", lambda data: data[:3000]),
        ("tokenizer.json", lambda data: data[:3000] + bytes(99) + data[3099:]),
        ("generation_config.json", None),
        ("generation_config.json", lambda data: data[:30]),
        ("maskllm.json", lambda data: data[:-20]),
    ],
)
def test_every_command_refuses_a_damaged_copy(exports, text_file, tmp_path, format, pattern, change):
    copy, name = damaged(exports / format, tmp_path / "copy", pattern, change)
    out = "--out", tmp_path / "out"
    commands = [
        ("inspect", copy),
        ("eval", "--model", copy, "--data", text_file),
        ("export", "--model", copy, *out),
    ]
    if format == "hf":
        commands.append(("prune", "--model", copy, "--method", "magnitude", *out))
    for command in commands:
        code, _, err = run_cli(*command)
        assert code == 2 and name in err and "is damaged" in err and "Copy it again" in err, command


def test_so_do_from_pretrained_and_the_python_api(exports, tokenizer, tmp_path):
    with pytest.raises(UserError, match="the export is damaged"):
        AutoModelForCausalLM.from_pretrained(damaged(exports / "packed", tmp_path / "packed", SHARD, flip)[0])
    model = AutoModelForCausalLM.from_pretrained(damaged(exports / "hf", tmp_path / "hf", SHARD, flip)[0])
    npz, _ = damaged(exports / "npz", tmp_path / "npz", "mask.npz", flip)
    for call in (
        lambda: maskllm.keep_sparse(model),
        lambda: maskllm.prune(model, method="magnitude"),
        lambda: maskllm.learn(model, tokenizer, texts=["text"]),
        lambda: maskllm.evaluate(model, tokenizer, texts=["text"]),
        lambda: maskllm.export(model, tokenizer, make_mask(model), tmp_path / "out"),
        lambda: maskllm.load_mask(npz),
        lambda: maskllm.load_mask(tmp_path / "hf"),
        lambda: maskllm.run(
            model=tmp_path / "hf", texts=[english()[:20_000]], seq_len=32, out=tmp_path / "run"
        ),
    ):
        with pytest.raises(UserError, match="the export is damaged"):
            call()


def test_weights_that_would_be_loaded_in_place_of_the_exported_ones_are_refused(
    exports, tiny_llama, tmp_path
):
    shutil.copy(tiny_llama / "model.safetensors", copy := shutil.copytree(exports / "hf", tmp_path / "copy"))
    with pytest.raises(UserError, match=r"model\.safetensors was not exported"):
        verify_export(copy)


def test_inspecting_a_run_checks_its_packed_export_too(exports, tmp_path):
    make_mask(tiny_model()).save(tmp_path / "mask.safetensors")
    shutil.copytree(exports / "hf", tmp_path / "model")
    _, name = damaged(exports / "packed", tmp_path / "packed", SHARD, flip)
    assert f"packed/{name} has changed" in run_cli("inspect", tmp_path)[2]


@pytest.mark.parametrize(("pattern", "change"), [(SHARD, flip), ("chat_template.jinja", None)])
def test_an_export_from_the_hub_is_checked_too(exports, tmp_path, monkeypatch, pattern, change):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for name in ("whole", "broken"):
        (tmp_path / f"models--org--{name}/refs").mkdir(parents=True)
        (tmp_path / f"models--org--{name}/refs/main").write_text("a" * 40)
    shutil.copytree(exports / "hf", tmp_path / "models--org--whole/snapshots" / ("a" * 40))
    damaged(exports / "hf", tmp_path / "models--org--broken/snapshots" / ("a" * 40), pattern, change)
    assert weights_source("org/whole") == "org/whole"
    with pytest.raises(UserError, match="the export is damaged"):
        weights_source("org/broken")


def test_the_card_and_the_template_are_the_users_to_edit_and_inspect_names_them(exports, tmp_path):
    copy, _ = damaged(exports / "hf", tmp_path / "copy", "chat_template.jinja", lambda data: b"Hi. " + data)
    (copy / "README.md").unlink()
    found = run_json("inspect", copy)
    assert (found["edited_files"], found["missing_files"]) == (["chat_template.jinja"], ["README.md"])
    assert "edited_files" not in run_json("inspect", exports / "hf")


def test_the_manifest_has_the_checksum_that_other_tools_compute(exports):
    shard = next((exports / "hf").glob(SHARD))
    assert (
        ExportManifest.find(exports / "hf").files[shard.name]
        == hashlib.sha256(shard.read_bytes()).hexdigest()
    )


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_of_the_manifest_opens_and_a_newer_one_is_refused(tmp_path, version):
    shutil.copy(FIXTURES / f"manifest-v{version}.json", path := tmp_path / "maskllm.json")
    (tmp_path / "model.safetensors").write_bytes(b"")
    (tmp_path / "config.json").write_text("{}")
    manifest = ExportManifest.find(tmp_path)
    assert (manifest.format, manifest.pattern, manifest.weights_changed) == ("packed", "2:4", False)
    verify_export(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"1")
    with pytest.raises(UserError, match="has changed since"):
        verify_export(tmp_path)
    path.write_text(path.read_text().replace(f'"version": {version}', '"version": 3'))
    with pytest.raises(UserError, match=r"version 3.*Upgrade"):
        ExportManifest.find(tmp_path)


@pytest.mark.parametrize(
    ("name", "value"),
    [("model.norm.weight", torch.nan), ("lm_head.weight", torch.inf), ("mtp.fc.weight", torch.nan)],
)
def test_no_tensor_of_an_export_is_nan_pruned_or_not(tiny_llama, tmp_path, name, value):
    file = shutil.copytree(tiny_llama, tmp_path / "source") / "model.safetensors"
    tensors = {"mtp.fc.weight": torch.ones(2, 2)} | {k: x.clone() for k, x in load_file(file).items()}
    tensors[name].view(-1)[1] = value
    save_file(tensors, file, {"format": "pt"})
    code, _, err = run_cli(
        "prune", "--model", file.parent, "--method", "magnitude", "--out", tmp_path / "out"
    )
    assert code == 2 and f"{name} is not finite" in err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("format", "factor", "packs"),
    [
        *(
            ("packed-fp8", factor, packs)
            for factor, packs in ((1e7, False), (1e5, True), (1e-4, True), (1e-7, False))
        ),
        *(
            ("packed-int4", factor, packs)
            for factor, packs in ((1e6, False), (1e5, True), (1e-3, True), (1e-5, False))
        ),
    ],
)
def test_a_layer_beyond_the_formats_range_keeps_its_weights(tokenizer, tmp_path, format, factor, packs):
    model = tiny_model()
    for layer in (model.model.layers[0].mlp.down_proj, model.lm_head):
        layer.weight *= factor
    (mask := make_mask(model)).apply(model)
    weight, head = model.model.layers[0].mlp.down_proj.weight.clone(), model.lm_head.weight.clone()
    notices = export_model(model, tokenizer, mask, tmp_path, format, fp8_head=True)
    found = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert isinstance(found.model.layers[0].mlp.down_proj, SparseLinear) == packs
    assert any("would clip the weights" in notice for notice in notices) != packs
    unpack_model(found)
    for ours, theirs in ((found.model.layers[0].mlp.down_proj.weight, weight), (found.lm_head.weight, head)):
        assert (ours - theirs).norm() < 0.1 * theirs.norm()  # int4 costs 8 % on Gaussian weights
