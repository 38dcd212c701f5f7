"""Bad input to `maskllm run`: one message, before the long work, and nothing left behind."""

import os

import pytest
import torch

from maskllm.config.cluster import ClusterOptions
from ray_jobs.cluster import connection
from support.cli import run_cli
from support.masks import make_mask
from support.models import tiny_model
from support.ray import free_port
from support.runs import TINY


@pytest.fixture
def refusal(tiny_llama, text_file, tmp_path):
    def refuse(*flags, data=text_file):
        out = tmp_path / "out"
        code, stdout, err = run_cli("run", "--model", tiny_llama, "--data", data, *TINY, "--out", out, *flags)
        assert (code, stdout) == (2, "") and err.count("error:") == 1 and "Traceback" not in err, err
        assert "[1/4]" not in err and not out.exists()
        return err

    return refuse


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--model", "./absent"], "does not exist"),
        (["--data", "absent.txt"], "absent.txt does not exist"),
        (["--seq-len", "512"], "Use 256 or less"),
        (["--prior", "absent.safetensors"], "does not exist"),
        (["--mask", "a.safetensors"], "Add --update-weights"),
        (["--mask", "a.safetensors", "--update-weights", "--recipe", "paper"], "Drop --prior and --recipe"),
        (["--recipe", "fixed", "--update-weights", "--learning-rate", "1"], "--weight-learning-rate"),
        (["--sparsity", "0.6"], "sparser --pattern"),
        (["--workers", "3"], "--batch-size 6"),
        (["--workers", "4", "--tensor-parallel", "4"], "--tensor-parallel 2"),
        (["--out", "/tmp/ray/session/runtime_resources/working_dir_files/pkg/runs"], "which Ray deletes"),
        (["--address", "http://127.0.0.1:8265"], "ray job submit"),
    ],
)
def test_bad_flags(refusal, flags, words):
    assert words in refusal(*flags)


@pytest.mark.parametrize("text", ["", "Twenty tokens are too few."])
def test_too_little_text(refusal, tmp_path, text):
    (tmp_path / "little.txt").write_text(text)
    assert "little.txt" in refusal(data=tmp_path / "little.txt")


def test_a_prior_of_another_model(refusal, tmp_path):
    make_mask(tiny_model(seed=1)).save(tmp_path / "other.safetensors")
    assert "other weights" in refusal("--prior", tmp_path / "other.safetensors")


def test_a_sparsity_that_the_layers_of_the_prior_cannot_reach(refusal, tmp_path):
    make_mask(tiny_model(), keep_dense=("mlp",)).save(tmp_path / "part.safetensors")
    assert "16.7% of the weights at most" in refusal(
        "--prior", tmp_path / "part.safetensors", "--sparsity", 0.4
    )


def test_a_folder_that_holds_something_else(refusal, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    assert "already holds something else" in refusal("--out", tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("config.yaml", "mine")]


def test_a_cluster_that_is_not_there(refusal):
    assert "Cannot join" in refusal("--address", f"127.0.0.1:{free_port()}")


@pytest.mark.slow
def test_more_than_the_machine_has(refusal):
    many = 2 * os.cpu_count()
    with connection.connect(ClusterOptions()):  # one Ray for all of these
        workers = ("--workers", many, "--batch-size", many)
        assert f"Asked for {many} workers with 1 CPU and no GPU each, but the cluster has" in refusal(
            *workers
        )
        assert "Gave up after 1 s" in refusal(*workers, "--wait-for-resources", "1")
        assert "GB are free" in refusal("--keep-checkpoints", 10**10)
        assert torch.cuda.is_available() or "no GPU. Use --device cpu" in refusal("--device", "cuda")


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine where torch has no GPU")
def test_a_gpu_that_torch_cannot_use_does_not_lead_to_learning_on_cpus(refusal, monkeypatch):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')
    assert "driver 580 or later" in refusal("--device", "auto")
