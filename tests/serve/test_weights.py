"""A deployment keeps to the weights that it began with."""

import json
import shutil

import pytest

from maskllm.config.common import ModelOptions
from maskllm.errors import UserError
from serve import model as served
from serve.weights import source_of, weights_name
from support.models import save_tiny_model
from support.serving import loaded, prompt_logprobs


def name_of(folder):
    return weights_name(ModelOptions(model=str(folder)))


def test_the_name_follows_the_weights_and_not_the_folder(packed, other, tiny_llama, tmp_path):
    for number, folder in enumerate((packed, tiny_llama)):
        copy = shutil.copytree(folder, tmp_path / str(number), copy_function=shutil.copyfile)
        (copy / "README.md").write_text("My own card")
        assert name_of(copy) == name_of(folder)
    retrained = save_tiny_model(tmp_path / "retrained", seed=1)
    assert len(set(map(name_of, (packed, other, tiny_llama, retrained)))) == 4


def test_an_adapters_name_covers_its_base(tiny_llama, packed, tmp_path):
    (tmp_path / "adapter_model.safetensors").write_bytes(b"the same adapter")
    names = set()
    for base in (tiny_llama, packed):
        (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
        names.add(name_of(tmp_path))
    assert len(names) == 2


def test_a_hub_model_goes_by_its_commit_and_keeps_to_it(tiny_llama, other, tmp_path, monkeypatch):
    commit, repository = "0123456789abcdef" + "f" * 24, tmp_path / "models--org--tiny"
    shutil.copytree(tiny_llama, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert name_of("org/tiny") == commit
    shutil.copytree(other, repository / "snapshots" / ("1" * 40))
    (repository / "refs/main").write_text("1" * 40)
    assert name_of("org/tiny") == "1" * 40
    assert prompt_logprobs(loaded("org/tiny", commit)) == prompt_logprobs(loaded(tiny_llama))


def test_a_wrong_path_is_refused_and_a_config_alone_is_left_to_the_engine(tiny_llama, tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        name_of(tmp_path / "missing")
    shutil.copy(tiny_llama / "config.json", tmp_path)
    assert name_of(tmp_path) == "none"


def test_a_late_replica_follows_an_extended_run_and_takes_no_other_weights(packed, other, tmp_path):
    name, export = name_of(packed), shutil.copytree(other, tmp_path / "packed")
    with pytest.raises(UserError, match=f"no longer holds the weights {name}"):
        loaded(export, name)
    shutil.copytree(other, tmp_path / "earlier/10-steps/packed")
    shutil.copytree(packed, tmp_path / "earlier/20-steps/packed")
    late = loaded(export, name)
    assert late.name == str(export)
    shutil.rmtree(export)
    assert source_of(ModelOptions(model=str(export)), name).endswith("20-steps/packed")
    assert prompt_logprobs(late) == prompt_logprobs(loaded(packed)) != prompt_logprobs(loaded(other))


def test_a_folder_that_is_replaced_during_the_load_is_refused(packed, other, tmp_path, monkeypatch):
    export, start = shutil.copytree(packed, tmp_path / "packed"), served._start_engine

    def replace_and_start(*arguments):
        shutil.copytree(other, export, dirs_exist_ok=True)
        return start(*arguments)

    monkeypatch.setattr(served, "_start_engine", replace_and_start)
    with pytest.raises(UserError, match="replaced while"):
        loaded(export)


def test_writing_over_the_files_does_not_change_a_running_model(tiny_llama, tmp_path):
    model = loaded(folder := shutil.copytree(tiny_llama, tmp_path / "model"))
    with (folder / "model.safetensors").open("r+b") as file:
        file.write(bytes((folder / "model.safetensors").stat().st_size))
    assert prompt_logprobs(model) == prompt_logprobs(loaded(tiny_llama))
