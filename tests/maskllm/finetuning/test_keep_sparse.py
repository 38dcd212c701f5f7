import copy

import peft
import pytest
import torch
import transformers

import maskllm
from maskllm.model.layers import prunable_layers
from maskllm.packed import is_packed
from support.models import english, tiny_model


@pytest.fixture
def batch(tokenizer):
    ids = torch.tensor(tokenizer(english()[:1000]).input_ids[:128]).view(4, 32)
    return {"input_ids": ids, "labels": ids}


def sparse_model(family="llama"):
    model = tiny_model(family)
    return model, maskllm.prune(model, method="magnitude")


def zeros(model):
    return [layer.weight == 0 for layer in prunable_layers(model)]


def loss(model, batch):
    with torch.no_grad():
        return model.eval()(**batch).loss.item()


def train(model, batch, folder):
    settings = {"max_steps": 6, "learning_rate": 1e-2, "weight_decay": 0.1, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **settings)
    rows = [{"input_ids": ids, "labels": ids} for ids in batch["input_ids"]]
    transformers.Trainer(model, arguments, train_dataset=rows).train()


def lora(model, **settings):
    conv1d = model.config.model_type == "gpt2"
    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules="all-linear", fan_in_fan_out=conv1d, **settings)
    )


def assert_packs(model, tokenizer, mask, batch, folder):
    expected = loss(model, batch)
    maskllm.export(model, tokenizer, mask, folder, format="packed")
    packed = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert is_packed(packed.config)
    assert loss(packed, batch) == pytest.approx(expected, rel=1e-5)
    assert "Kept weights: updated" in (folder / "README.md").read_text()


def test_full_fine_tuning_lowers_the_loss_keeps_every_zero_and_packs(tokenizer, batch, tmp_path):
    model, first_mask = sparse_model()
    before, start, weights = zeros(model), loss(model, batch), copy.deepcopy(prunable_layers(model)[0].weight)
    maskllm.keep_sparse(model)
    train(model.requires_grad_(True), batch, tmp_path / "trainer")
    assert loss(model, batch) < start - 0.5
    assert not prunable_layers(model)[0].weight.equal(weights)
    assert all(map(torch.equal, zeros(model), before))
    assert_packs(model, tokenizer, first_mask, batch, tmp_path / "packed")


@pytest.mark.parametrize(("family", "wrap_first"), [("llama", False), ("gpt2", True)])
def test_a_merged_lora_lowers_the_loss_keeps_every_zero_and_packs(
    family, wrap_first, tokenizer, batch, tmp_path
):
    base, _ = sparse_model(family)
    before, start = zeros(base), loss(base, batch)
    if wrap_first:
        mask = maskllm.keep_sparse(model := lora(base))
    else:
        mask, model = maskllm.keep_sparse(base), lora(base)
    train(model, batch, tmp_path / "trainer")
    trained = loss(model, batch)
    assert trained < start - 0.05
    with model.disable_adapter():
        assert loss(model, batch) == pytest.approx(start)
    merged = copy.deepcopy(model).merge_and_unload()
    assert loss(merged, batch) == pytest.approx(trained, rel=1e-5)  # the merge loses nothing
    assert all(map(torch.equal, zeros(merged), before))
    assert_packs(model, tokenizer, mask, batch, tmp_path / "packed")  # export merges by itself


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("by_hand", [False, True])
def test_any_update_keeps_the_zeros(family, by_hand, batch):
    """Muon mixes a matrix's entries, so it fills zeros even where their gradient is zero."""
    model, _ = sparse_model(family)
    before, start = zeros(model), loss(model, batch)
    maskllm.keep_sparse(model)
    model = copy.deepcopy(model)
    model.requires_grad_(True)(**batch).loss.backward()
    weights = [layer.weight for layer in prunable_layers(model)]
    if by_hand:
        for weight in weights:
            weight.data -= 0.1 * weight.grad
    else:
        torch.optim.Muon([weight for weight in weights if weight.ndim == 2], lr=0.01).step()
    assert loss(model, batch) < start
    assert all(map(torch.equal, zeros(model), before))


def test_what_would_fill_the_zeros_is_refused(tokenizer, batch, tmp_path):
    with pytest.raises(maskllm.UserError, match="is dense"):
        maskllm.keep_sparse(tiny_model())
    for settings, message in (
        ({"use_dora": True}, "DoRA"),
        ({"init_lora_weights": "pissa"}, "initialisation"),
    ):
        maskllm.keep_sparse(model := sparse_model()[0])
        with pytest.raises(maskllm.UserError, match=message):
            lora(model, **settings)
    mask, other = maskllm.keep_sparse(sparse_model()[0]), sparse_model()[0].requires_grad_(True)
    other(**batch).loss.backward()
    torch.optim.SGD(other.parameters(), lr=0.1).step()
    with pytest.raises(maskllm.UserError, match="lost its zeros"):
        maskllm.export(other, tokenizer, mask, tmp_path / "out")
