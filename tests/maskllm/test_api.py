import math
import re
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
import torch

import maskllm
from maskllm.arguments import naming_arguments
from maskllm.model.patterns import Pattern
from support.models import english, tiny_model


@pytest.mark.slow
def test_the_documented_example_runs_without_ray(tiny_llama, text_file, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "python.md").read_text()
    example = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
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


def test_evaluate_with_a_reference_gives_the_kl_of_plain_torch(tokenizer):
    model, reference, text = tiny_model(), tiny_model(seed=1), "The quick brown fox jumps over the lazy dog."
    ids = tokenizer(text, return_tensors="pt").input_ids
    ours, theirs = (one(ids).logits[0, :-1].log_softmax(-1) for one in (model, reference))
    expected = torch.nn.functional.kl_div(ours, theirs, log_target=True, reduction="batchmean")
    score = maskllm.evaluate(model, tokenizer, texts=text, reference=reference)
    assert score.kl == pytest.approx(expected.item(), rel=1e-4)


def test_a_data_set_is_read_as_its_texts_are(tokenizer):
    model, texts = tiny_model(), english()[:5000].split("\n\n")
    rows = datasets.Dataset.from_dict({"id": range(len(texts)), "text": texts}).select(range(3, 9))
    expected = maskllm.evaluate(model, tokenizer, texts=texts[3:9])
    assert maskllm.evaluate(model, tokenizer, rows.with_format("torch")) == expected
    with pytest.raises(maskllm.UserError, match="not a DatasetDict"):
        maskllm.evaluate(model, tokenizer, datasets.DatasetDict(test=rows))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_len": 512}, "seq_len=512 is beyond the model's 256 positions. Use 256 or less."),
        ({"steps": 0}, "steps must be at least 1, not 0."),
        (
            {"recipe": "quick"},
            "recipe quick only resumes a run that began with it. Leave it out: the default learns a better "
            "mask.",
        ),
        ({"recipe": "sr-ste"}, "The sr-ste recipe trains the weights. Add update_weights=True."),
    ],
)
def test_errors_name_arguments_and_not_flags(tokenizer, options, message):
    with pytest.raises(maskllm.UserError) as error:
        maskllm.learn(tiny_model(), tokenizer, texts=["text"], **options)
    assert str(error.value) == message


def test_a_shell_command_in_an_error_keeps_its_flags():
    with pytest.raises(maskllm.UserError) as error, naming_arguments():
        raise maskllm.UserError("Use --state lean --no-hard, or `maskllm export --format hf` on a--seed.")
    assert str(error.value) == "Use state='lean' hard=False, or `maskllm export --format hf` on a--seed."
