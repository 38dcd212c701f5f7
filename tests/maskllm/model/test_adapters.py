"""A merged adapter gives the logits of PEFT's unmerged one, or it is refused."""

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from maskllm import UserError
from maskllm.config.common import ModelOptions
from maskllm.masks import load_mask
from maskllm.model import loading
from support.architectures import tiny_architecture
from support.cli import run_json
from support.models import save_tiny_model

IDS = torch.arange(496, 512)[None]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def train(base, folder, targets=("q_proj", "up_proj"), **settings):
    """Saves an adapter as training would leave it, and returns PEFT's logits."""
    tuned = peft.get_peft_model(base, peft.LoraConfig(target_modules=list(targets), **settings))
    with torch.no_grad():
        for weight in tuned.parameters():
            weight += weight.requires_grad * 0.1 * torch.randn_like(weight)
        tuned.save_pretrained(folder)
        return tuned.eval()(input_ids=IDS).logits


def load(folder):
    return loading.load_model(ModelOptions(model=folder))


def assert_merged_and_exported(adapter, expected, kind=AutoModelForCausalLM):
    merged = load(adapter)
    torch.testing.assert_close(merged(IDS).logits, expected, atol=1e-4, rtol=1e-4)
    out = adapter.parent / "out"
    run_json("prune", "--model", adapter, "--method", "magnitude", "--out", out)
    load_mask(out).apply(merged)
    assert torch.equal(kind.from_pretrained(out / "model")(IDS).logits, merged(IDS).logits)
    assert run_json("inspect", out)["finished"] and not list(out.glob("model/adapter*"))


@pytest.mark.parametrize(
    ("tied", "rows", "settings"),
    [
        (False, 512, {"use_dora": True}),
        (False, 514, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (True, 576, {}),
        (True, 512, {"targets": ["q_proj", "lm_head"]}),
        (True, 512, {"targets": ["embed_tokens"]}),
        (True, 514, {"modules_to_save": ["embed_tokens"]}),
        (True, 514, {"trainable_token_indices": [511, 512, 513]}),
    ],
    ids=str,
)
def test_the_merged_model_is_the_adapted_one(tmp_path, tokenizer, tied, rows, settings):
    base = AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path / "base", tie_word_embeddings=tied))
    base.resize_token_embeddings(rows, mean_resizing=False)
    assert_merged_and_exported(tmp_path / "adapter", train(base, tmp_path / "adapter", **settings))


@pytest.mark.parametrize("kind", [AutoModelForCausalLM, AutoModelForImageTextToText])
def test_an_adapter_of_a_wrapped_model_or_of_its_text_part_is_applied(tmp_path, tokenizer, kind):
    tiny_architecture("qwen3_5").save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    expected = train(kind.from_pretrained(tmp_path / "base"), tmp_path / "adapter")
    assert_merged_and_exported(tmp_path / "adapter", expected, AutoModelForImageTextToText)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: {k.replace("layers.1", "layers.7"): v for k, v in x.items()}, "no place for its tensor"),
        (lambda x: {k: v for k, v in x.items() if "layers.1" not in k}, "lacks the tensor"),
        (lambda x: {k: v[:, :2].clone() for k, v in x.items()}, "size mismatch"),
        (lambda x: x | {"base_model.model.model.embed_tokens.weight": torch.ones(514, 64)}, "added tokens"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tiny_llama, tmp_path, change, cause):
    train(AutoModelForCausalLM.from_pretrained(tiny_llama), tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    save_file(change({name: x.clone() for name, x in load_file(file).items()}), file)
    with pytest.raises(UserError, match=cause):
        load(tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], alora_invocation_tokens=[5]),
    ],
    ids=["prompt", "activated"],
)
def test_an_adapter_that_is_no_change_of_weights_is_refused(tiny_llama, tmp_path, config):
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_llama), config).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="cannot be merged"):
        load(tmp_path)


def test_a_merge_that_changes_the_logits_is_caught(tiny_llama, tmp_path, monkeypatch):
    train(AutoModelForCausalLM.from_pretrained(tiny_llama), tmp_path)
    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", lambda *_, **__: None)
    with pytest.raises(UserError, match="changes the model's logits"):
        load(tmp_path)
