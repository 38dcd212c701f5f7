"""An export is its source folder with the changed tensors replaced."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import maskllm
from maskllm.config.common import ModelOptions
from maskllm.masks import changed_weights, load_mask
from maskllm.model.loading import load_model
from support.architectures import tiny_architecture
from support.cli import run_cli, run_json
from support.masks import make_mask
from support.models import save_tiny_model, tiny_model, tiny_tokenizer

IDS = torch.arange(3, 35)[None]
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def source(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "source")


def tensors(folder):
    return {
        name: x.clone() for file in folder.glob("model*.safetensors") for name, x in load_file(file).items()
    }


def store(folder, content):
    save_file(content, folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, without=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in without}))


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def prune(source, out=None):
    out = out or source.parent / "out"
    run_json("prune", "--model", source, "--method", "magnitude", "--out", out)
    return out / "model"


def assert_only_masked(before, after, layers):
    assert {k: x.dtype for k, x in before.items()} == {k: x.dtype for k, x in after.items()}
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert len(changed) == layers
    for name in changed:
        assert torch.equal(after[name], before[name] * (after[name] != 0))
        assert after[name].count_nonzero() == before[name].numel() // 2


def test_every_other_tensor_dtype_config_key_and_needed_file_comes_through(source):
    # The config asks for bfloat16, so loading rounds the stored float32 weights.
    edit_config(source, ["rope_parameters", "dtype"], rope_theta=5e5, torch_dtype="bfloat16", own_key=[1])
    edit_config(source, auto_map={"AutoModel": "own.Model"})
    extra = {
        "mtp.fc.weight": torch.randn(8, 8).half(),
        "model.layers.2.mlp.up_proj.weight": torch.randn(128, 64),  # where DeepSeek keeps its draft block
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.randn(8).double(),
        "model.layers.0.self_attn.k_proj.k_scale": torch.ones(1),
    }
    store(source, before := tensors(source) | extra)
    (source / "additional_chat_templates").mkdir()
    for name in ("preprocessor_config.json", "parts.py", "additional_chat_templates/rag.jinja"):
        (source / name).write_text("{}")
    for name in ("LICENSE", "licence.md", "MODEL_LICENSE", "LICENSE-APACHE.txt", "NOTICE", "USE_POLICY.md"):
        (source / name).write_text("terms")
    (source / "own.py").write_text("from .parts import Model")
    kept = files(source)
    save_file({"v_head.weight": torch.randn(1, 64)}, source / "value_head.safetensors")

    for folder in ("original", "checkpoint-5", ".git"):
        (source / folder).mkdir()
    for name in ("pytorch_model.bin", "original/consolidated.00.pth", "q4.GGUF", "model.onnx", ".git/HEAD"):
        (source / name).write_text("stale")
    torch.save(before, source / "backup.pt")
    save_file({UP: before[UP]}, source / "model-00001-of-00009.safetensors")
    save_file({f"w{i}": x for i, x in enumerate(before.values())}, source / "checkpoint-5/other.safetensors")

    prune(source, source / "first")
    out = prune(source, source / "runs/second")
    assert_only_masked(before, tensors(out), 14)
    found = files(out)
    assert found.keys() == kept.keys() | {"README.md", "maskllm.json"}
    assert [name for name in kept if found[name] != kept[name]] == ["model.safetensors"]


@pytest.mark.parametrize("layout", ["no prefix", "pickled", "expert shards"])
def test_tensors_keep_their_stored_names_and_files(tmp_path, layout):
    source = save_tiny_model(tmp_path / "source", "mixtral" if layout == "expert shards" else "gpt2")
    before = tensors(source)
    (source / "model.safetensors").unlink()
    if layout == "no prefix":  # as GPT-2 is published
        before = {name.removeprefix("transformer."): x for name, x in before.items()}
        store(source, before := before | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)})
    elif layout == "pickled":
        torch.save(
            before | {"lm_head.weight": before["transformer.wte.weight"]}, source / "pytorch_model.bin"
        )
        before["lm_head.weight"] = before["transformer.wte.weight"]
    else:
        tiny_model("mixtral").save_pretrained(source, max_shard_size="200KB")
    out = prune(source)
    assert_only_masked(before, tensors(out), 32 if layout == "expert shards" else 8)
    assert not (out / "pytorch_model.bin").exists()
    for index in source.glob("*.index.json"):
        assert json.loads((out / index.name).read_text()) == json.loads(index.read_text())
    expected = AutoModelForCausalLM.from_pretrained(source)
    load_mask(out.parent).apply(expected)
    assert torch.equal(AutoModelForCausalLM.from_pretrained(out)(IDS).logits, expected(IDS).logits)


@pytest.mark.parametrize("name", ["qwen3_5", "mistral3"])
def test_a_vision_tower_survives_pruning_packing_and_unpacking(tmp_path, tokenizer, name):
    tiny_architecture(name).save_pretrained(source := tmp_path / "source")
    tokenizer.save_pretrained(source)
    out, packed, back = prune(source), tmp_path / "packed", tmp_path / "back"
    assert_only_masked(tensors(source), tensors(out), len(load_mask(out.parent).names))
    run_json("export", "--model", out, "--format", "packed", "--out", packed)
    tower = {key: x for key, x in tensors(source).items() if "vis" in key}
    assert tower and all(torch.equal(tensors(packed)[key], tower[key]) for key in list(tower)[:3])
    run_json("export", "--model", packed, "--out", back)
    assert_only_masked(tensors(out), tensors(back), 0)
    assert json.loads((back / "config.json").read_text()) == json.loads((source / "config.json").read_text())
    # The mask also fits the model with its tower, whatever names the text layers have there.
    whole = AutoModelForImageTextToText.from_pretrained(source)
    load_mask(out.parent).apply(whole)
    assert torch.equal(whole(IDS).logits, AutoModelForImageTextToText.from_pretrained(back)(IDS).logits)


def test_a_model_that_was_changed_in_memory_is_exported_as_it_is(tmp_path):
    source = save_tiny_model(tmp_path / "source", dtype=torch.bfloat16, num_hidden_layers=3)
    store(source, tensors(source) | {"mtp.fc.weight": torch.ones(2, 2)})
    model, tokenizer = AutoModelForCausalLM.from_pretrained(source).float(), tiny_tokenizer()
    tokenizer.add_tokens(["<new>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    del model.model.layers[2]
    model.config.num_hidden_layers, model.generation_config.top_k = 2, 7
    for weight in model.requires_grad_(False).parameters():
        weight += 1e-4
    maskllm.export(model, tokenizer, make_mask(model), out := tmp_path / "out")

    found, info = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not info["missing_keys"] and set(info["unexpected_keys"]) == {"mtp.fc.weight"}
    assert torch.equal(found(IDS).logits, model(IDS).logits) and found.generation_config.top_k == 7
    assert AutoTokenizer.from_pretrained(out)("<new>").input_ids == [512]


def test_trained_norms_reach_the_export_and_the_next_run(source, tokenizer, tmp_path):
    dense, model = (load_model(ModelOptions(model=source)) for _ in range(2))
    model.model.norm.weight += 1
    mask, run = make_mask(model).bound_to(model, weights_changed=True), tmp_path / "run"
    # While a run is going, its best checkpoint has the mask and the weights.
    for step, each in (("00000002", make_mask(model, seed=1)), ("00000010", mask)):
        each.save(run / f"checkpoints/best-{step}/mask.safetensors")
    save_file(dict(model.named_parameters()), run / "checkpoints/best-00000010/weights.safetensors")
    assert load_mask(run).fingerprint() == mask.fingerprint()
    stopped = changed_weights(str(run), mask, dense)
    mask.save(run / "mask.safetensors")
    maskllm.export(model, tokenizer, mask, run / "model")
    for weights in (stopped, changed_weights(str(run), mask, dense)):
        assert weights.keys() == {*mask.names, "model.norm.weight"}
        assert torch.equal(weights["model.norm.weight"], dense.model.norm.weight + 1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda w: {UP: w.to(torch.float8_e4m3fn), f"{UP}_scale": torch.ones(1)}, "stored as float8_e4m3fn"),
        (lambda w: {UP: torch.zeros(128, 32, dtype=torch.uint8)}, "stored as uint8"),
        (lambda w: {UP.replace("weight", "pre_quant_scale"): torch.ones(64)}, "pre_quant_scale beside"),
        (lambda w: {UP.replace("weight", "lora_A.weight"): torch.ones(2, 64)}, "lora_A.weight beside"),
        (lambda w: {UP.replace("weight", "bias"): torch.ones(128)}, "up_proj.bias beside"),
        (lambda w: {UP: w[:64].clone()}, "its config.json asks for [128, 64]"),
    ],
)
def test_weights_that_mean_something_else_are_refused(source, tmp_path, change, cause):
    store(source, tensors(source) | change(tensors(source)[UP]))
    code, _, err = run_cli("prune", "--model", source, "--method", "magnitude", "--out", tmp_path / "out")
    assert code == 2 and cause in err and not (tmp_path / "out").exists()


def test_scales_of_single_experts_are_found_too(tmp_path):
    source = save_tiny_model(tmp_path, "mixtral")
    store(
        source, tensors(source) | {"model.layers.1.block_sparse_moe.experts.3.w2.input_scale": torch.ones(1)}
    )
    with pytest.raises(maskllm.UserError, match="input_scale beside"):
        load_model(ModelOptions(model=source))


@pytest.mark.slow
def test_a_hub_models_own_files_come_through(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M"
    try:
        model, tokenizer = load_model(ModelOptions(model=name)), AutoTokenizer.from_pretrained(name)
    except (OSError, maskllm.UserError):
        pytest.skip(f"needs {name} from the hub")
    maskllm.export(model, tokenizer, maskllm.prune(model, method="magnitude", prune_only=[UP]), tmp_path)
    for file in ("config.json", "tokenizer_config.json", "merges.txt", "generation_config.json"):
        with open(transformers.utils.cached_file(name, file), "rb") as published:
            assert (tmp_path / file).read_bytes() == published.read()
    (tmp_path / "model.safetensors").unlink()
