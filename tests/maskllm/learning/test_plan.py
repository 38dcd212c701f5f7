import pytest
import transformers

from maskllm.config.learn import LearnOptions
from maskllm.errors import UserError
from maskllm.learning import check_run
from maskllm.learning.costs import GIB
from support.cli import run_cli, run_json
from support.models import tiny_model

LLAMA_2_7B = transformers.LlamaConfig(max_position_embeddings=4096)
LLAMA_3_8B = transformers.LlamaConfig(intermediate_size=14336, num_key_value_heads=8, vocab_size=128256)


def plan(config, gigabytes, **options):
    return check_run(config, LearnOptions(**{"batch_size": 8} | options), 4096, gigabytes * 0.99 * GIB)


@pytest.mark.parametrize(("config", "measured"), [(LLAMA_2_7B, 68.59), (LLAMA_3_8B, 74.98)])
def test_the_plan_gives_the_peak_that_was_measured_on_an_h100(config, measured):
    chosen = plan(config, 80, recipe="lean")
    assert (chosen.micro_batch, chosen.recompute) == (1, 0)
    assert chosen.memory / GIB == pytest.approx(measured, rel=0.02)


def test_recomputation_and_tensor_parallelism_go_only_as_far_as_memory_demands():
    tight = plan(LLAMA_2_7B, 64)
    assert 0 < tight.recompute < 32
    with pytest.raises(UserError, match="leave --micro-batch and --recompute unset"):
        plan(LLAMA_2_7B, 64, recompute=tight.recompute - 1)
    assert plan(LLAMA_2_7B, 80, workers=4).tensor_parallel == 1
    assert plan(LLAMA_2_7B, 40, workers=4).tensor_parallel == 2


def test_a_run_that_cannot_fit_is_told_what_would():
    with pytest.raises(UserError, match="use 4 GPUs with --batch-size 8"):
        plan(LLAMA_2_7B, 24)
    with pytest.raises(UserError, match="--state lean"):
        plan(LLAMA_2_7B, 80, recipe="paper")


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"workers": 4, "tensor_parallel": 4}, "2 key/value heads. Use --tensor-parallel 2"),
        ("llama", {"workers": 3, "tensor_parallel": 2}, "Use --workers 4"),
        ("llama", {"workers": 3}, "Use --batch-size 6"),
        ("llama", {"micro_batch": 3}, "Use --batch-size 6"),
        ("gpt2", {"workers": 2, "tensor_parallel": 2}, "Use --tensor-parallel 1"),
        ("llama", {"pattern": "unstructured"}, "needs an N:M"),
        ("llama", {"pattern": "8:16"}, "12,870 patterns"),
    ],
)
def test_an_impossible_layout_is_refused_with_one_that_works(family, options, message):
    with pytest.raises(UserError, match=message):
        check_run(tiny_model(family).config, LearnOptions(**options), 64)


def test_the_command_needs_only_the_config(tmp_path):
    LLAMA_2_7B.save_pretrained(tmp_path)
    flags = ["plan", "--model", tmp_path, "--seq-len", 4096, "--batch-size", 256]
    found = run_json(*flags, "--gpus", 8, "--gpu-memory", 40)
    assert (found["workers"], found["tensor_parallel"], found["tokens"]) == (8, 2, 2000 * 256 * 4096)
    code, out, _ = run_cli(*flags)
    assert code == 0 and "--micro-batch 1 --recompute 0" in out


def test_the_command_takes_the_flag_that_saves_a_byte_a_weight(tmp_path):
    LLAMA_2_7B.save_pretrained(tmp_path)
    flags = ["plan", "--model", tmp_path, "--seq-len", 4096, "--micro-batch", 1, "--recompute", 0]
    saved = run_json(*flags)["memory"] - run_json(*flags, "--momentum", 0)["memory"]
    assert saved == pytest.approx(32 * (4 * 4096 * 4096 + 3 * 4096 * 11008), rel=0.01)
