"""The rows that a sparse model is judged against: rounded, of another vocabulary, and in the harness."""

import json
import math

import pytest
import tokenizers
import torch
import transformers

from maskllm.evaluation.rounding import baseline_rounding, rounded
from maskllm.model.layers import prunable_layers
from support.cli import run_cli, run_json
from support.masks import make_mask
from support.models import english, save_tiny_model, tiny_model

SHARP = {"initializer_range": 0.1, "hidden_size": 128}
TEXT = "Café: " + english()[:300]
SCHEMES = {"fp8": "FP8_DYNAMIC", "int4": "W4A16"}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alternatives")
    save_tiny_model(folder / "dense", **SHARP)
    make_mask(tiny_model(**SHARP)).save(folder / "mask.safetensors")
    (folder / "text.txt").write_text(TEXT, "utf-8")
    return folder


@pytest.fixture(autouse=True)
def in_work(work, monkeypatch):
    monkeypatch.chdir(work)


def quantised_by_compressed_tensors(name, dtype=torch.float32):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    model = tiny_model(dtype=dtype, **SHARP)
    config = quantization.QuantizationConfig(config_groups={SCHEMES[name]: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in prunable_layers(model):
        arguments = layer.module.quantization_scheme.weights
        groups = layer.weight.unflatten(-1, (-1, arguments.group_size or layer.inputs))
        scale, _ = quantization.utils.calculate_qparams(*groups.aminmax(dim=-1), arguments)
        layer.module.weight_scale.data.copy_(scale)
    return model


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rounded_model_computes_what_compressed_tensors_does(name, dtype):
    model, ids = tiny_model(dtype=dtype, **SHARP), torch.arange(3, 19)[None]
    dense, layers = model(ids).logits, prunable_layers(model)
    with rounded(layers, baseline_rounding(name, layers)):
        assert model(ids).logits.equal(quantised_by_compressed_tensors(name, dtype)(ids).logits)
        assert not model(ids).logits.equal(dense)
    assert model(ids).logits.equal(dense)


def test_baselines_round_the_dense_model_and_fail_no_threshold(tokenizer):
    command = ("eval", "--model", "dense", "--data", "text.txt", "--baselines", "fp8", "int4")
    _, *rows = run_json(*command, "--mask", "mask.safetensors")["results"]
    ids = torch.tensor([tokenizer(TEXT).input_ids])
    for row, name in zip(rows, SCHEMES, strict=True):
        expected = quantised_by_compressed_tensors(name)(ids, labels=ids).loss.item()
        assert (row["baseline"], row["loss"]) == (name, pytest.approx(expected, rel=1e-4))
    code, out, _ = run_cli(*command, "--reference", "dense", "--threshold", "kl=0")
    assert code == 0
    assert "dense in int4 is simulated: round to nearest, weights in groups of 128" in out
    assert "The test set is tiny" in out


def test_another_vocabulary_is_compared_by_bits_per_byte_on_the_same_text(work, tokenizer):
    letters = tokenizers.ByteLevelBPETokenizer()
    letters.train_from_iterator([""], 256, show_progress=False)  # a token for each byte
    backend = tokenizers.Tokenizer.from_str(letters.to_str())
    other = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    other.save_pretrained(work / "bytes")
    (small := tiny_model(vocab_size=256, initializer_range=0.1)).save_pretrained(work / "bytes")

    command = ("eval", "--model", "dense", "--data", "text.txt", "--compare", "bytes", "--reference", "dense")
    ours, theirs = run_json(*command, "--max-tokens", 40)["results"]
    own = tokenizer(TEXT).input_ids[:40]
    context, size = len(tokenizer.decode(own[:1]).encode()), len(tokenizer.decode(own[1:]).encode())
    assert ours["bits_per_byte"] == pytest.approx(ours["loss"] * 39 / math.log(2) / size)
    ids = torch.tensor([other(tokenizer.decode(own)).input_ids])
    loss = small(ids, labels=ids.masked_fill(torch.arange(ids.shape[1]) < context, -100)).loss.item()
    assert (theirs["tokens"], theirs["bits_per_byte"]) == (size, pytest.approx(loss / math.log(2)))
    assert not {"perplexity", "loss", "kl"} & theirs.keys()


def test_each_source_of_a_blend_gets_its_own_figures(work):
    (work / "prose.txt").write_text(english()[:1500])
    (work / "digits.txt").write_text("0 1 2 3 4 5 6 7 8 9 " * 60)
    command = ("eval", "--model", "dense", "--seq-len", 32, "--data")
    found = run_json(*command, 1, "prose.txt", 1, "digits.txt")
    assert list(found["sources"]) == ["prose.txt", "digits.txt"]
    for name, own in found["sources"].items():
        alone = run_json(*command, 1, name, "--max-tokens", 32 * own["windows"])
        assert own["perplexity"] == pytest.approx(alone["perplexity"])
        assert own["intervals"]["perplexity"][0] < own["perplexity"] < own["intervals"]["perplexity"][1]
    assert "| on digits.txt" in run_cli(*command, 1, "prose.txt", 1, "digits.txt")[1]


def test_a_harness_task_gives_each_row_what_the_harness_gives_by_itself(work, tokenizer, monkeypatch):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # it runs pip
    words = english().split()
    records = [{"context": " ".join(words[n : n + 6]), "next": words[n + 6]} for n in range(0, 120, 10)]
    (work / "words.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    task = {"task": "words", "dataset_path": "json", "test_split": "test", "output_type": "loglikelihood"}
    task |= {"dataset_kwargs": {"data_files": {"test": "words.jsonl"}, "cache_dir": "cache"}}
    task |= {"doc_to_text": "{{context}}", "doc_to_target": " {{next}}"}
    (work / "words.yaml").write_text(json.dumps(task))

    flags = (
        "--mask",
        "mask.safetensors",
        "--baselines",
        "int4",
        "--harness",
        "words.yaml",
        "--harness-limit",
        9,
    )
    rows = run_json("eval", "--model", "dense", *flags)["results"]
    make_mask(sparse := tiny_model(**SHARP)).apply(sparse)
    for row, model in zip(rows, (sparse, quantised_by_compressed_tensors("int4")), strict=True):
        settings = {"task_manager": TaskManager(include_defaults=False), "limit": 9, "bootstrap_iters": 0}
        theirs = lm_eval.simple_evaluate(HFLM(model, tokenizer=tokenizer), tasks=["words.yaml"], **settings)
        expected = {
            f"words/{name}": theirs["results"]["words"][f"{name},none"] for name in ("perplexity", "acc")
        }
        assert row["harness"] == pytest.approx(expected, rel=1e-3)
