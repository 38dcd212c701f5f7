"""A fixed sample of the architectures in transformers. `scripts/model_table.py` tries all of them."""

from pathlib import Path

import pytest

from support.architecture_trial import cause_of, outcome

PAGE = (Path(__file__).parents[3] / "docs/models.md").read_text()
WORKING = {
    "": "llama4 qwen3 qwen3_vl gemma3 gemma4 mistral3 phi phi3 glm4_moe granite gpt2 gpt_neox",
    "one example a row": "qwen3_5 gpt_oss opt falcon_h1",
}
WORKING[""] += (
    " glm_moe_dsa mllama"  # blocks that hand on more than hidden states, and blocks that text skips
)
REFUSED = {"blip-2": "text alone", "paligemma": "not causal", "t5gemma2": "encoder-decoder"}


@pytest.mark.parametrize(("name", "limits"), [(x, k) for k, names in WORKING.items() for x in names.split()])
def test_prune_learn_export_and_reload(tmp_path, tokenizer, name, limits):
    assert outcome(name, tmp_path, tokenizer) == ("works", limits)
    assert f"| {limits.capitalize() or 'None'} |" in next(x for x in PAGE.splitlines() if f"`{name}`" in x)


@pytest.mark.parametrize(("name", "cause"), REFUSED.items())
def test_a_refusal_names_its_true_cause(tmp_path, tokenizer, name, cause):
    status, message = outcome(name, tmp_path, tokenizer)
    assert status == "refused" and cause in cause_of(message)
