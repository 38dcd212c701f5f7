from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM

from maskllm.masks import load_mask
from support.cli import run_cli, run_json
from support.models import save_tiny_model, tiny_model, tiny_tokenizer


@pytest.fixture
def calibration(text_file):
    return ["--data", text_file, "--seq-len", 32, "--calibration-samples", 4]


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def assert_refused(message, *arguments):
    code, out, err = run_cli("prune", *arguments)
    assert (code, out) == (2, "") and message in err and "Traceback" not in err, err


@pytest.mark.parametrize("dtype", ["auto", "float16"])
def test_kept_weights_and_tied_embeddings_keep_every_bit(tmp_path, calibration, dtype):
    source = save_tiny_model(tmp_path / "dense", tie_word_embeddings=True, dtype=torch.bfloat16)
    result = run_json("prune", "--model", source, *calibration, "--dtype", dtype, "--out", tmp_path / "out")
    assert (result["layers"], result["sparsity"], result["notes"]) == (14, 0.5, [])

    dense, sparse, mask = load(source), load(result["model"]), load_mask(result["mask"])
    assert sparse.dtype == torch.bfloat16 and sparse.lm_head.weight is sparse.model.embed_tokens.weight
    for name, weight in dense.named_parameters():
        assert torch.equal(sparse.get_parameter(name), weight * mask[name] if name in mask else weight)
    with safe_open(tmp_path / "out/model/model.safetensors", "pt") as file:
        assert sum("embed" in name or "head" in name for name in list(file.keys())) == 1


def test_an_update_replaces_an_earlier_one_shot_result(tmp_path, tiny_llama, calibration):
    run_json("prune", "--model", tiny_llama, "--method", "magnitude", "--out", tmp_path)
    result = run_json("prune", "--model", tiny_llama, *calibration, "--update-weights", "--out", tmp_path)
    dense, sparse, mask = load(tiny_llama), load(result["model"]), load_mask(tmp_path)
    assert mask.method == "sparsegpt" and mask.weights_changed
    for name in mask.names:
        assert torch.equal(sparse.get_parameter(name) != 0, mask[name])
        assert not torch.equal(sparse.get_parameter(name), dense.get_parameter(name) * mask[name])


def test_an_odd_width_stays_dense_by_name_and_counts(tmp_path, calibration):
    source = save_tiny_model(tmp_path / "dense", intermediate_size=30)
    code, out, _ = run_cli("prune", "--model", source, *calibration, "--out", tmp_path / "out")
    assert code == 0
    assert "Left dense (30 inputs are no multiple of 4): model.layers.{0-1}.mlp.down_proj.weight." in out
    attention, projection = 2 * 64 * 64 + 2 * 32 * 64, 30 * 64
    assert f"{(attention + 2 * projection) / 2 / (attention + 3 * projection):.1%}" in out
    mlp = load(tmp_path / "out/model").model.layers[0].mlp
    assert mlp.down_proj.weight.all() and (mlp.up_proj.weight.view(30, -1, 4).count_nonzero(-1) == 2).all()


def test_activations_beyond_float16_need_the_models_own_dtype(tmp_path, calibration):
    model = tiny_model(dtype=torch.bfloat16)
    model.model.layers[0].post_attention_layernorm.weight.fill_(5000)
    model.save_pretrained(tmp_path / "dense")
    tiny_tokenizer().save_pretrained(tmp_path / "dense")
    arguments = ["--model", tmp_path / "dense", *calibration, "--out", tmp_path / "out"]
    assert_refused("use --dtype bfloat16", *arguments, "--dtype", "float16")
    assert not (tmp_path / "out").exists()
    assert run_json("prune", *arguments)["sparsity"] == 0.5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prune-only", "lm_head"], "always stay dense"),
        (["--keep-dense", "missing.txt"], "missing.txt: No such file"),
        (["--pattern", "4:2"], "not possible"),
        (["--pattern", "2:7"], "no multiple of 7"),
        (["--sparsity", "0.6"], "sparser --pattern"),
        (["--pattern", "unstructured", "--sparsity", "60"], "write 0.6"),
        (["--method", "wanda", "--update-weights"], "cannot update weights"),
        (["--seq-len", "999"], "beyond the model's 256"),
    ],
)
def test_bad_options_leave_nothing(tmp_path, tiny_llama, calibration, flags, message):
    assert_refused(message, "--model", tiny_llama, *calibration, "--out", tmp_path / "out", *flags)
    assert not list(tmp_path.iterdir())


def test_missing_text_and_a_quantized_model_are_refused(tmp_path, tiny_llama):
    assert_refused("Give --data", "--model", tiny_llama, "--out", tmp_path / "out")
    config = tiny_model().config
    config.quantization_config = {"quant_method": "gptq", "bits": 4}
    config.save_pretrained(tmp_path / "gptq")
    assert_refused("gptq", "--model", tmp_path / "gptq", "--method", "magnitude", "--out", tmp_path / "out")


def test_nothing_but_a_one_shot_result_is_overwritten(tmp_path, tiny_llama):
    flags = ["--method", "magnitude", "--out", tmp_path]
    (tmp_path / "notes.txt").write_text("mine")
    assert_refused("already holds something else", "--model", tiny_llama, *flags)
    (tmp_path / "notes.txt").unlink()

    run_json("prune", "--model", tiny_llama, *flags)
    assert_refused("would replace the --model", "--model", tmp_path / "model", *flags)
    (tmp_path / "model/notes.txt").write_text("mine")
    assert_refused("notes.txt", "--model", tiny_llama, *flags)
    replace(load_mask(tmp_path), method="learned").save(tmp_path / "mask.safetensors")
    assert_refused("holds a learned mask", "--model", tiny_llama, *flags)
