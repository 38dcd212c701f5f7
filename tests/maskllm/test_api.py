import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import maskllm
from maskllm.patterns import Pattern
from support.models import english, tiny_model


def test_the_documented_example_runs_without_ray(tiny_llama, text_file, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "python.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    before = f"import sys; sys.modules['ray'] = None; MODEL, TEXT = {str(tiny_llama)!r}, {str(text_file)!r}\n"
    after = "print(type(model.model.layers[0].mlp.up_proj).__name__)"
    done = subprocess.run(
        [sys.executable, "-c", before + example + after], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.split()[-1:] == ["SparseLinear"], done.stderr
    assert len(maskllm.load_mask(tmp_path / "mask.safetensors").names) == 14


def test_prune_and_learn_change_the_model_in_place(tokenizer):
    texts, original = english()[:20_000].split("\n\n"), tiny_model().state_dict()
    pruned, learned = tiny_model(), tiny_model()
    prior = maskllm.prune(pruned, tokenizer, texts=texts, method="wanda", seq_len=32, calibration_samples=8)
    mask = maskllm.learn(
        learned, tokenizer, texts=texts, prior=prior, seq_len=32, steps=10, loss="next-token"
    )
    assert mask.fingerprint() != prior.fingerprint()
    for model, its_mask in (pruned, prior), (learned, mask):
        for name in its_mask.names:
            assert Pattern(2, 4).holds(its_mask[name])
            assert torch.equal(model.get_parameter(name), original[name] * its_mask[name])


def test_evaluate_gives_the_loss_of_stock_transformers(tokenizer):
    model, text = tiny_model(), "The quick brown fox jumps over the lazy dog."
    ids = tokenizer(text, return_tensors="pt").input_ids
    expected = math.exp(model(ids, labels=ids).loss)
    assert maskllm.evaluate(model, tokenizer, texts=text).perplexity == pytest.approx(expected, rel=1e-5)


def test_mistakes_raise_one_kind_of_error(tokenizer):
    with pytest.raises(maskllm.UserError, match="Did you mean steps"):
        maskllm.learn(tiny_model(), tokenizer, texts=["text"], step=3)
    with pytest.raises(maskllm.UserError, match="calibrates on text"):
        maskllm.prune(tiny_model())
    with pytest.raises(AttributeError):
        maskllm.train  # noqa: B018
