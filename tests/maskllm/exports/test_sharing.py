"""An export is made to be uploaded, so it holds nothing private."""

import json
import shutil

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import maskllm
from maskllm.model.origin import shareable_name
from support.cli import run_json
from support.masks import make_mask

PRIVATE_FILES = (
    *(".env", "train.jsonl", "train.py", "training_args.bin", "trainer_state.json", "license_plates.txt"),
    *("LICENSE_KEY", "tokenizer_corpus.txt", "data/config.json", "data/LICENSE", "wandb/debug.log"),
    "additional_chat_templates/notes.txt",
)
PRIVATE_SETTINGS = {
    "config.json": {
        "_name_or_path": "acme/tuned",
        "training": {"data_files": ["/srv/acme/chats.jsonl"], "output_dir": "runs/acme/7", "epochs": 3},
        "tracker": "https://user:acme@wandb.example/run",
    },
    "tokenizer_config.json": {
        "name_or_path": "acme",
        "tokenizer_file": "C:\\acme\\t.json",
        "token": "hf_acme",
    },
    "generation_config.json": {"origin": "s3://acme/models", "stop_strings": ["/end/of/turn"]},
    "preprocessor_config.json": {"cache_dir": "~/acme"},
}


@pytest.fixture
def source(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "acme" / "tuned")
    for name in PRIVATE_FILES:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("acme")
    for name, added in PRIVATE_SETTINGS.items():
        stored = json.loads((folder / name).read_text()) if (folder / name).exists() else {}
        (folder / name).write_text(json.dumps(stored | added))
    (folder / "README.md").write_text("---\nlicense: mit\n---\nTuned for acme.")
    return folder


def leaks(folder):
    return [path.name for path in folder.rglob("*") if path.is_file() and b"acme" in path.read_bytes()]


def test_no_command_passes_on_a_private_file_path_or_secret(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # so that the model's path looks like a name on the hub
    run_json("prune", "--model", "acme/tuned", "--method", "magnitude", "--out", "shared/pruned")
    flags = "--model", source, "--mask", "shared/pruned"
    notices = run_json("export", *flags, "--format", "packed", "--out", "shared/packed")["notices"]
    run_json("export", *flags, "--format", "npz", "--out", "shared/npz")
    run_json("export", "--model", "shared/packed", "--out", "shared/again")
    assert leaks(tmp_path / "shared") == []
    for export in ("pruned/model", "packed", "npz", "again"):
        assert "license: mit" in (tmp_path / "shared" / export / "README.md").read_text()
    for name in (".env", "train.jsonl", "data/", "data_files", "tokenizer_file"):
        assert name in " ".join(notices)
    model = AutoModelForCausalLM.from_pretrained("shared/packed")
    assert model.config.training == {"epochs": 3}
    assert model.generation_config.stop_strings == ["/end/of/turn"]


def test_nor_does_a_model_and_tokenizer_that_were_changed_in_memory(source, tmp_path):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(source), AutoTokenizer.from_pretrained(source)
    tokenizer.add_special_tokens({"extra_special_tokens": ["/think/now"]})
    model.config.log_file = str(source / "log")
    maskllm.export(model, tokenizer, make_mask(model), tmp_path / "out")
    assert leaks(tmp_path / "out") == []
    assert "/think/now" in AutoTokenizer.from_pretrained(tmp_path / "out").all_special_tokens


@pytest.mark.parametrize(
    ("name", "shared"),
    [
        ("org/model", "org/model"),
        ("/home/acme/.cache/huggingface/hub/models--org--model/snapshots/0a1b", "org/model"),
        ("s3://acme/runs/tuned/", ".../tuned"),
        ("~/acme/tuned", ".../tuned"),
        (".../tuned", ".../tuned"),
        ("not recorded", "not recorded"),
    ],
)
def test_a_model_is_named_without_the_folders_above_it(name, shared):
    assert shareable_name(name) == shared
