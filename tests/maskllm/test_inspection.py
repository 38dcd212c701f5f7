import shutil
from pathlib import Path

import pytest
import safetensors.torch

from maskllm.exports.write import export_model
from maskllm.masks import difference
from support.cli import run_cli, run_json
from support.masks import make_mask, save_npz, save_pt
from support.megatron import save_checkpoint
from support.models import save_tiny_model, tiny_model, tiny_tokenizer

FIXTURES = Path(__file__).parents[1] / "fixtures"
Q = "model.layers.0.self_attn.q_proj.weight"


def refusal(*arguments):
    code, out, err = run_cli("inspect", *arguments)
    assert (code, out) == (2, "")
    return err


@pytest.fixture
def run(tmp_path):
    model = tiny_model()
    mask = make_mask(model, keep_dense=["down_proj"])
    mask.save(tmp_path / "run" / "mask.safetensors")
    export_model(model, tiny_tokenizer(), mask, tmp_path / "run" / "model")
    return tmp_path / "run"


def test_a_mask_is_the_same_in_every_format(tiny_llama, tmp_path):
    model = tiny_model()
    mask = make_mask(model)
    mask.save(tmp_path / "ours.safetensors")
    paths = [
        tmp_path / "ours.safetensors",
        save_npz(mask, tmp_path / "a.npz"),
        save_pt(mask, tmp_path / "a.pt"),
    ]
    found = [run_json("inspect", path) for path in paths]
    found.append(
        run_json("inspect", save_checkpoint(tmp_path / "megatron", model, mask), "--model", tiny_llama)
    )
    facts = {"kind": "mask", "pattern": "2:4", "sparsity": 0.5, "pruned_layers": 14, "weights": 73728}
    assert all((facts | {"fingerprint": mask.fingerprint()}).items() <= each.items() for each in found)
    assert "model.layers.{0-1}.mlp.up_proj.weight" in run_cli("inspect", paths[0])[1]
    assert "other weights" in refusal(paths[0], "--model", save_tiny_model(tmp_path / "other", seed=1))


def test_a_pattern_that_no_kernel_speeds_up_is_said_to_be_so(tmp_path):
    mask = make_mask(tiny_model(), "4:8")
    mask.method = "\x1b[2Jclear"
    mask.save(tmp_path / "wide")
    assert run_json("inspect", tmp_path / "wide")["accelerated"] is False
    assert "\x1b" not in run_cli("inspect", tmp_path / "wide")[1]


def test_a_model_counts_its_dense_layers(run, tiny_llama):
    found = run_json("inspect", run / "model")
    assert (found["format"], found["pattern"], found["checksums"]) == ("hf", "2:4", "match")
    assert (found["pruned_layers"], found["dense_layers"]) == (12, 2)
    assert found["sparsity"] == pytest.approx(0.5 * (73728 - 2 * 8192) / 73728)
    assert {x["pattern"] for x in found["layers"] if "down_proj" in x["name"]} == {"dense"}
    dense = run_json("inspect", tiny_llama)
    assert (dense["pattern"], dense["sparsity"], dense["parameters"]) == ("dense", 0, found["parameters"])
    packed = run_json("inspect", FIXTURES / "packed-v1")
    assert (packed["format"], packed["pattern"]) == ("packed", "2:4")


def test_a_run_is_checked_against_its_own_mask(run):
    shutil.copy(FIXTURES / "report-v1" / "report.json", run)
    found = run_json("inspect", run)
    assert (found["kind"], found["finished"]) == ("run", True)
    assert found["perplexity"].keys() >= {"dense", "prior", "learned"}
    weights = safetensors.torch.load_file(run / "model" / "model.safetensors")
    weights[Q] = weights[Q].masked_fill(weights[Q] == 0, 0.01)
    safetensors.torch.save_file(weights, run / "model" / "model.safetensors")
    assert "has changed since the export" in refusal(run)
    (run / "model" / "maskllm.json").unlink()
    assert f"{Q} has weights where the mask prunes" in refusal(run)


def test_an_unfinished_run_lists_its_checkpoints(tmp_path):
    (tmp_path / "checkpoints" / "step-000010").mkdir(parents=True)
    assert run_json("inspect", tmp_path) == {"kind": "run", "finished": False, "checkpoints": ["step-000010"]}


def test_tokens_are_counted(shared):
    found = run_json("inspect", shared / "data" / "megatron" / "meg-gpt2-openwebtext_text_document.idx")
    assert (found["kind"], found["documents"], found["tokens"]) == ("tokens", 1000, 1361845)


def test_two_masks_are_compared_by_layer(run, tmp_path):
    a, b = make_mask(tiny_model(), keep_dense=["down_proj"]), make_mask(tiny_model(), seed=1)
    found = run_json("inspect", run, save_npz(b, tmp_path / "b.npz"))
    assert {layer["name"]: layer["differ"] for layer in found["layers"]} == difference(a, b)
    assert [layer["dense_in"] for layer in found["layers"]].count("a") == 2
    assert 0.8 < found["differ"] < 0.95  # five groups in six by chance, and all of the dense layers'
    assert run_json("inspect", run, run / "model")["differ"] == 0
    assert f"{difference(a, b)[Q]:.2%}" in run_cli("inspect", run, tmp_path / "b.npz")[1]


def test_bad_input(run, tmp_path, text_file):
    assert "does not exist" in refusal(tmp_path / "absent")
    assert "is no mask" in refusal(text_file)
    assert "holds no" in refusal(tmp_path)
    assert "3 paths" in refusal(run, run, run)
    assert "Leave it out" in refusal(run / "model", "--model", run / "model")
    weights = run / "model" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    assert "the export is damaged" in refusal(run / "model")
    (run / "model" / "maskllm.json").unlink()
    assert "Cannot load the weights" in refusal(run / "model")
