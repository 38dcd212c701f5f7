import json
import shutil
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from maskllm.config.common import ModelOptions
from maskllm.errors import UserError
from maskllm.model import loading
from support.models import tiny_model


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def edit_config(folder, **changes):
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )


def test_a_wrong_path_is_refused_with_the_right_one(folder):
    for name, message in [
        (folder / "missing", "does not exist"),
        (folder.parent, f"Did you mean {folder}"),
        (folder / "config.json", "is a file"),
    ]:
        with pytest.raises(UserError, match=message):
            loading.load_config(ModelOptions(model=name))


def test_missing_and_damaged_files_are_refused(folder):
    options, file = ModelOptions(model=folder), folder / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items() if "1.mlp.up" not in name}
    save_file(weights, file, {"format": "pt"})
    with pytest.raises(UserError, match=r"lacks 1 .* model\.layers\.1\.mlp\.up_proj"):
        loading.load_model(options)
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(UserError, match="Cannot load the weights"):
        loading.load_model(options)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(UserError, match="tokenizer"):
        loading.load_tokenizer(options)


def test_a_models_own_code_does_not_run_unasked(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_config(folder, model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(UserError, match="--trust-remote-code"):
        loading.load_config(ModelOptions(model=folder))
    assert not (folder / "ran").exists()


def test_a_quantized_model_is_refused_by_name(folder):
    edit_config(folder, quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(UserError, match=r"already quantized or packed \(gptq\)"):
        loading.require_dense(loading.load_config(ModelOptions(model=folder)))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_weights_are_mapped_so_that_the_workers_of_a_node_share_them(tiny_llama):
    model = loading.load_model(ModelOptions(model=tiny_llama))
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(tiny_llama) in line]
    mapped = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    assert all(any(p.data_ptr() in span for span in mapped) for p in model.parameters())


def test_the_window_is_modest_by_default_and_never_beyond_the_model():
    assert loading.window_length(tiny_model(max_position_embeddings=131072).config, None) == 2048
    assert loading.window_length(tiny_model("gpt2").config, None) == 256
    assert loading.window_length(tiny_model("bloom").config, 5000) == 5000
    with pytest.raises(UserError, match="beyond the model's 256 positions"):
        loading.window_length(tiny_model().config, 257)
