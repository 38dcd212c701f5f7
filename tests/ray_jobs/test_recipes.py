import pytest
from transformers import LlamaConfig

from maskllm.learning import check_run
from ray_jobs.cli import parse

LLAMA_3 = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
SHAPES = {
    "llama-2-7b": {},
    "llama-2-13b": {
        "hidden_size": 5120,
        "intermediate_size": 13824,
        "num_hidden_layers": 40,
        "num_attention_heads": 40,
    },
    "llama-3-8b": LLAMA_3,
    "llama-3.1-8b": LLAMA_3,
    "llama-3.1-70b": LLAMA_3
    | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_llama_recipe_fits_its_gpus_on_paper(name):
    _, config, _ = parse(["run", "--config", name, "--out", "out"])
    plan = check_run(LlamaConfig(**SHAPES[name]), config, config.seq_len, gpu_bytes=80e9)
    assert (plan.workers, plan.tensor_parallel) == (config.workers, config.tensor_parallel)
    assert config.steps * config.batch_size * config.seq_len < config.max_tokens


def test_the_demo_needs_only_text_and_a_folder():
    _, config, _ = parse(["run", "--config", "demo", "--data", "text.txt", "--out", "out"])
    assert (config.model, config.recipe) == ("HuggingFaceTB/SmolLM2-135M", "auto")
