import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from maskllm import UserError
from maskllm.exports.write import export_model, verify_weights
from maskllm.io.export_manifest import ExportManifest
from maskllm.masks import load_mask
from maskllm.model.layers import prunable_layers
from maskllm.model.patterns import Pattern
from support.cli import run_cli, run_json
from support.masks import make_mask, same_bits, save_npz
from support.models import save_tiny_model, tiny_model, tiny_tokenizer

FIXTURES = Path(__file__).parents[2] / "fixtures"
Q = "model.layers.0.self_attn.q_proj.weight"
IDS = torch.arange(3, 35)[None]


@pytest.fixture(scope="module")
def mask_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "mask.safetensors"
    make_mask(tiny_model()).save(path)
    return path


def export(model, out, *flags):
    return run_json("export", "--model", model, "--out", out, *flags)


def refusal(*arguments):
    code, out, err = run_cli(*arguments)
    assert (code, out) == (2, "")
    return err


def tensors(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def same_tensors(a, b):
    return a.keys() == b.keys() and all(
        torch.equal(a[k].view(torch.uint8), b[k].view(torch.uint8)) for k in a
    )


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_the_export_is_2_4_with_the_original_bits(tmp_path, family):
    source = save_tiny_model(tmp_path / "source", family, dtype=torch.bfloat16)
    before, dense = (source / "model.safetensors").read_bytes(), tiny_model(family, dtype=torch.bfloat16)
    mask = make_mask(dense)
    mask.save(tmp_path / "mask.safetensors")
    export(source, tmp_path / "out", "--mask", tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    for name, weight in model.named_parameters():
        original = dense.get_parameter(name)
        expected = original.masked_fill(~mask[name], 0) if name in mask else original
        assert torch.equal(weight.view(torch.int16), expected.view(torch.int16))
    for layer in prunable_layers(model):
        stored = layer.weight.T if family == "gpt2" else layer.weight
        assert (stored.reshape(-1, 4) != 0).sum(-1).max() == 2
    assert (source / "model.safetensors").read_bytes() == before
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert not {"sparsity_config", "quantization_config"} & config.keys()


@pytest.mark.parametrize("format", ["hf", "packed"])
def test_tied_embeddings_stay_tied_and_are_stored_once(tmp_path, format):
    dense = tiny_model(tie_word_embeddings=True)
    embedding = dense.get_input_embeddings().weight.clone()
    export_model(dense, tiny_tokenizer(), make_mask(dense), tmp_path, format)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model.lm_head.weight.data_ptr() == model.get_input_embeddings().weight.data_ptr()
    assert torch.equal(model.lm_head.weight, embedding)
    assert sum(tensor.shape == embedding.shape for tensor in tensors(tmp_path).values()) == 1


def test_everything_around_the_weights_survives_the_source(tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    dense, tokenizer = tiny_model(dtype=torch.bfloat16, vocab_size=520), tiny_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|turn|>"]})
    tokenizer.chat_template = "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}\n{% endfor %}"
    dense.save_pretrained(source)
    tokenizer.save_pretrained(source)
    # A temperature without do_sample is published often, and transformers refuses to save it.
    generation = {"eos_token_id": [2, 512], "temperature": 0.6, "top_p": 0.9}
    (source / "generation_config.json").write_text(json.dumps(generation))
    (source / "LICENSE.txt").write_text("terms")
    mask = make_mask(dense)
    mask.save(tmp_path / "mask.safetensors")
    export(source, out, "--mask", tmp_path / "mask.safetensors")
    expected = transformers.GenerationConfig.from_pretrained(source).to_dict()
    shutil.rmtree(source)

    model, info = AutoModelForCausalLM.from_pretrained(out, local_files_only=True, output_loading_info=True)
    assert not any(info.values())
    assert model.dtype == torch.bfloat16
    assert model.generation_config.to_dict() == expected
    assert model.generation_config.eos_token_id == [2, 512]
    loaded, chat = AutoTokenizer.from_pretrained(out), [{"role": "user", "content": "Is it sparse?"}]
    assert loaded.get_vocab() == tokenizer.get_vocab()
    assert loaded.apply_chat_template(chat, tokenize=False) == "<|turn|>user: Is it sparse?\n"
    assert loaded.apply_chat_template(chat) == tokenizer.apply_chat_template(chat)
    mask.apply(dense)
    assert torch.equal(model(IDS).logits, dense(IDS).logits)
    assert len({path.stat().st_mode for path in [*out.iterdir(), tmp_path / "mask.safetensors"]}) == 1
    assert (out / "LICENSE.txt").read_text() == "terms"
    assert "2:4 sparse" in (out / "README.md").read_text()


def test_weights_that_training_made_dense_again_are_exported_sparse(tmp_path):
    model = tiny_model().requires_grad_()
    mask = make_mask(model)
    mask.apply(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1)
    for _ in range(5):
        model(IDS, labels=IDS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    mask = mask.bound_to(model, weights_changed=True)
    with pytest.raises(UserError, match="has weights where the mask prunes"):
        verify_weights(model, mask)
    export_model(model, tiny_tokenizer(), mask, tmp_path)
    assert all(torch.equal(tensors(tmp_path)[name] != 0, mask[name]) for name in mask.names)


def test_an_export_that_would_not_be_what_it_says_fails(tmp_path):
    model = tiny_model()
    false_claim = replace(make_mask(model, "4:8"), pattern=Pattern(2, 4))
    with pytest.raises(UserError, match="is not 2:4 sparse"):
        export_model(model, tiny_tokenizer(), false_claim, tmp_path / "out")
    model = tiny_model()
    mask = make_mask(model)
    model.get_parameter(Q)[0, :4] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        export_model(model, tiny_tokenizer(), mask, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_packed_is_small_and_unpacks_bit_for_bit(tmp_path, family):
    dense = tiny_model(family, dtype=torch.bfloat16)
    mask = make_mask(dense)
    layer = prunable_layers(dense)[0]
    layer.inputs_last(layer.weight)[0, :7] = 0  # groups that keep fewer than two
    export_model(dense, tiny_tokenizer(), mask.bound_to(dense), tmp_path / "hf")
    export(tmp_path / "hf", tmp_path / "packed", "--format", "packed")
    export(tmp_path / "packed", tmp_path / "back")
    plain, packed = tensors(tmp_path / "hf"), tensors(tmp_path / "packed")
    assert same_tensors(tensors(tmp_path / "back"), plain)
    assert "quantization_config" not in (tmp_path / "back" / "config.json").read_text()
    packed_bytes = sum(
        tensor.nbytes for name, tensor in packed.items() if name.endswith((".values", ".meta"))
    )
    assert packed_bytes / sum(plain[name].nbytes for name in mask.names) == 9 / 16
    assert ExportManifest.find(tmp_path / "back").method == "random"


def test_fp8_says_that_it_changed_the_weights_and_scores_close_to_them(
    tiny_llama, mask_file, text_file, tmp_path
):
    fp8, plain = tmp_path / "fp8", tmp_path / "plain"
    export(tiny_llama, fp8, "--mask", mask_file, "--format", "packed-fp8")
    export(tiny_llama, plain, "--mask", mask_file)
    found = run_json("inspect", fp8)
    assert (found["format"], found["pattern"], found["weights_changed"]) == ("packed-fp8", "2:4", True)
    assert "rounded to fp8" in (fp8 / "README.md").read_text()
    scored = run_json("eval", "--model", fp8, "--reference", plain, "--data", text_file, "--max-tokens", 200)
    assert 0 < scored["kl"] < 1e-3
    with (fp8 / "model.safetensors").open("ab") as file:
        file.write(b"0")
    assert "the export is damaged" in refusal("export", "--model", fp8, "--out", plain)


def test_npz_export_is_a_mask_for_export(tiny_llama, mask_file, tmp_path):
    export(tiny_llama, tmp_path / "npz", "--mask", mask_file, "--format", "npz")
    assert same_bits(load_mask(tmp_path / "npz" / "mask.npz", tiny_model()), load_mask(mask_file))
    export(tiny_llama, tmp_path / "a", "--mask", tmp_path / "npz")
    export(tiny_llama, tmp_path / "b", "--mask", mask_file)
    assert same_tensors(tensors(tmp_path / "a"), tensors(tmp_path / "b"))


def test_bad_input_gets_one_message_and_writes_nothing(tiny_llama, mask_file, tmp_path):
    other = save_tiny_model(tmp_path / "other", seed=1)
    make_mask(tiny_model()).bound_to(tiny_model(seed=1), weights_changed=True).save(tmp_path / "changed")
    save_npz(make_mask(tiny_model(), "4:8"), tmp_path / "wide.npz")
    cases = {
        (tmp_path / "absent", "--mask", mask_file): "does not exist",
        (tiny_llama, "--mask", tmp_path / "absent"): "does not exist",
        (tiny_llama,): "is dense",
        (other, "--mask", mask_file): "other weights",
        (other, "--mask", mask_file, "--format", "npz"): "other weights",
        (tiny_llama, "--mask", tmp_path / "changed"): "does not stand alone",
        (other, "--mask", tmp_path / "changed", "--format", "npz"): "changed weights",
        (tiny_llama, "--mask", tmp_path / "wide.npz", "--format", "packed"): "Only a 2:4 mask",
    }
    before = sorted(tmp_path.iterdir())
    for arguments, message in cases.items():
        assert message in refusal("export", "--out", tmp_path / "out", "--model", *arguments)
    assert sorted(tmp_path.iterdir()) == before


def test_only_an_earlier_export_is_replaced(tiny_llama, mask_file, tmp_path):
    command = ("export", "--model", tiny_llama, "--mask", mask_file, "--out", tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    assert "notes.txt" in refusal(*command)
    (tmp_path / "notes.txt").unlink()
    run_json(*command)
    run_json(*command, "--format", "packed")
    assert "would replace the --model" in refusal("export", "--model", tmp_path, "--out", tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    assert "notes.txt" in refusal(*command)
    assert ExportManifest.find(tmp_path).format == "packed"


def test_the_card_of_a_runs_mask_has_the_runs_figures(tiny_llama, mask_file, tmp_path):
    run = shutil.copytree(FIXTURES / "report-v1", tmp_path / "run")
    shutil.copy(mask_file, run)
    export(tiny_llama, run / "model", "--mask", run)
    export(run / "model", tmp_path / "packed", "--format", "packed")
    learned = json.loads((run / "report.json").read_text())["perplexity"]["learned"]
    assert all(
        f"{learned:.2f}" in (x / "README.md").read_text() for x in (run / "model", tmp_path / "packed")
    )


def test_an_object_store_can_hold_the_mask_and_the_export(tiny_llama, mask_file, s3, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (s3 / "run" / "mask.safetensors").write_bytes(mask_file.read_bytes())
    for format in ("hf", "packed"):
        export(tiny_llama, s3 / "out", "--mask", s3 / "run", "--format", format)
        found = run_json("inspect", s3 / "out")
        assert (found["format"], found["pattern"], found["checksums"]) == (format, "2:4", "match")
    assert "something else" in refusal("export", "--model", s3 / "out", "--out", s3 / "run")


LARGE_EXPORT = """
import pathlib, resource, signal, sys
from maskllm import UserError
from maskllm.exports.write import export_model
from support.masks import make_mask
from support.models import tiny_model, tiny_tokenizer

def memory(name):
    return next(int(x.split()[1]) for x in open("/proc/self/status") if x.startswith(name)) << 10

out, small = pathlib.Path(sys.argv[1]), tiny_model()
export_model(small, tiny_tokenizer(), make_mask(small), out / "warm-up")
model = tiny_model(hidden_size=512, intermediate_size=2048, num_hidden_layers=13, vocab_size=512)
mask, before = make_mask(model, "unstructured"), memory("VmRSS")
open("/proc/self/clear_refs", "w").write("5")
export_model(model, tiny_tokenizer(), mask, out / "whole", shard_size="20MB")
print(memory("VmHWM") - before)

experts = tiny_model("mixtral", hidden_size=256, intermediate_size=1024, num_hidden_layers=10)
few, before = make_mask(experts, "unstructured", keep_dense=["experts"]), memory("VmRSS")
open("/proc/self/clear_refs", "w").write("5")
export_model(experts, tiny_tokenizer(), few, out / "warm-up", shard_size="20MB")
print(memory("VmHWM") - before)

# A disk that fills up: the first shard fits under this limit on a file's size, and a later one does not.
sizes = [path.stat().st_size for path in sorted((out / "whole").glob("*.safetensors"))]
assert sum(sizes) > 200e6 and max(sizes) > sizes[0]
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (sizes[0], sizes[0]))
try:
    export_model(model, tiny_tokenizer(), mask, out / "failed", shard_size="20MB")
except UserError as error:
    print(error)
"""


@pytest.mark.slow
def test_saving_needs_no_second_copy_and_a_failed_write_leaves_nothing(tmp_path):
    tests = Path(__file__).parents[2]
    script = (
        f"import sys; sys.path.remove(''); sys.path += [{str(tests.parent)!r}, {str(tests)!r}]{LARGE_EXPORT}"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *extra, message = done.stdout.splitlines()[-3:]
    assert max(map(int, extra)) < 40e6
    assert "Nothing was kept" in message
    assert sorted(path.name for path in tmp_path.iterdir()) == ["warm-up", "whole"]
    shutil.rmtree(tmp_path)


def test_experts_in_many_shards_keep_their_published_names(tmp_path):
    model = tiny_model("mixtral")
    export_model(model, tiny_tokenizer(), make_mask(model), tmp_path / "ours", shard_size="200KB")
    model.save_pretrained(tmp_path / "stock")
    index = json.loads((tmp_path / "ours" / "model.safetensors.index.json").read_text())["weight_map"]
    found = {
        name: safetensors.torch.load_file(tmp_path / "ours" / file)[name] for name, file in index.items()
    }
    assert same_tensors(found, tensors(tmp_path / "stock"))
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path / "ours")(IDS).logits, model(IDS).logits)
