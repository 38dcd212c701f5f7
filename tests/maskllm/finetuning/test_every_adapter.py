"""However an adapter was added, the export computes what was trained, or it is refused before training."""

import copy
import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import maskllm
from maskllm.config.common import ModelOptions
from maskllm.exports.write import export_model
from maskllm.model.layers import prunable_layers
from maskllm.model.loading import load_model
from support.masks import make_mask
from support.models import tiny_model, tiny_tokenizer

IDS = torch.arange(480, 512)[None]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse")
    for name, model in (("tied", tiny_model(tie_word_embeddings=True)), ("experts", tiny_model("mixtral"))):
        export_model(model, tiny_tokenizer(), make_mask(model, keep_dense=["o_proj"]), folder / name)
    return folder


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def lora(*targets, **settings):
    return peft.LoraConfig(target_modules=list(targets) or "all-linear", **settings)


def add_adapter(model, config):
    model.add_adapter(config)
    return model


def inject(model, config):
    return peft.inject_adapter_in_model(config, model)


def two_at_once(model, config):
    model = peft.get_peft_model(model, config, mixed=True)
    model.add_adapter("second", lora("q_proj", "up_proj"))
    model.set_adapter(["default", "second"])
    return model


def train(model):
    before = model.eval()(input_ids=IDS).logits.detach()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 3e-2)
    for _ in range(3):
        model(input_ids=IDS, labels=IDS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    after = model(input_ids=IDS).logits.detach()
    assert (after - before).norm() > 0.02 * before.norm()
    return after


def assert_is(model, logits, start):
    torch.testing.assert_close(model(IDS).logits, logits, atol=1e-4, rtol=1e-4)
    for ours, theirs in zip(prunable_layers(model), prunable_layers(load(start)), strict=True):
        assert torch.equal(ours.weight == 0, theirs.weight == 0)


@pytest.mark.parametrize("hold_first", [True, False])
@pytest.mark.parametrize(
    ("name", "add", "config"),
    [
        ("tied", add_adapter, lambda: lora("q_proj", "lm_head")),
        ("tied", inject, lambda: lora("v_proj", "embed_tokens")),
        ("tied", two_at_once, lambda: lora("q_proj")),
        ("tied", peft.get_peft_model, lambda: lora("embed_tokens", "lm_head", ensure_weight_tying=True)),
        ("tied", peft.get_peft_model, lambda: lora("q_proj", modules_to_save=["mlp", "lm_head"])),
        ("tied", peft.get_peft_model, lambda: lora("q_proj", trainable_token_indices=[490, 511])),
        ("tied", peft.get_peft_model, lambda: lora("o_proj", use_dora=True)),  # which is dense
        ("tied", peft.get_peft_model, lambda: peft.LNTuningConfig(target_modules=["input_layernorm"])),
        ("experts", peft.get_peft_model, lora),
        ("experts", add_adapter, lambda: lora("q_proj", target_parameters=["experts.down_proj"])),
    ],
)
def test_the_export_is_the_model_that_was_trained(sparse, tokenizer, tmp_path, name, add, config, hold_first):
    model = load(sparse / name)
    if hold_first:
        mask, model = maskllm.keep_sparse(model), add(model, config())
    else:
        mask = maskllm.keep_sparse(model := add(model, config()))
    logits = train(model)
    maskllm.export(model, tokenizer, mask, tmp_path)
    assert_is(load(tmp_path), logits, sparse / name)


def test_pefts_own_merge_leaves_tied_embeddings_alone(sparse, tokenizer, tmp_path):
    mask = maskllm.keep_sparse(model := load(sparse / "tied"))
    logits = train(model := peft.get_peft_model(model, lora("q_proj", "lm_head")))
    maskllm.export(model.merge_and_unload(), tokenizer, mask, tmp_path)
    assert_is(load(tmp_path), logits, sparse / "tied")


def test_a_trainers_lower_precision_does_not_fail_the_check(sparse, tokenizer, tmp_path):
    mask = maskllm.keep_sparse(model := load(sparse / "tied"))
    logits = train(add_adapter(model, lora()))
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)  # as accelerate leaves it
    maskllm.export(model, tokenizer, mask, tmp_path)
    assert_is(load(tmp_path), logits, sparse / "tied")


@pytest.mark.parametrize(("name", "add"), [("tied", add_adapter), ("experts", peft.get_peft_model)])
def test_a_saved_adapter_is_still_masked_when_a_command_or_a_trainer_loads_it(sparse, tmp_path, name, add):
    maskllm.keep_sparse(model := load(sparse / name))
    logits = train(model := add(model, lora()))
    model.save_pretrained(tmp_path)
    assert_is(load_model(ModelOptions(model=str(tmp_path))), logits, sparse / name)
    maskllm.keep_sparse(base := load(sparse / name))
    torch.testing.assert_close(peft.PeftModel.from_pretrained(base, tmp_path)(input_ids=IDS).logits, logits)


@pytest.mark.parametrize("hold_first", [True, False])
@pytest.mark.parametrize(
    "config",
    [
        lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        lambda: peft.AdaptionPromptConfig(task_type="CAUSAL_LM", adapter_len=2, adapter_layers=1),
        lambda: peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]),
        lambda: lora("o_proj", task_type="CAUSAL_LM", alora_invocation_tokens=[5]),
        lambda: lora("q_proj", layer_replication=[(0, 2), (1, 2)]),
        lambda: lora("q_proj", lora_bias=True),
        lambda: lora("o_proj", lora_bias=True),
    ],
)
def test_what_no_export_could_hold_is_refused_before_training(sparse, config, hold_first):
    model = load(sparse / "tied")
    with pytest.raises(maskllm.UserError, match=r"merged|plain LoRA"):
        if hold_first:
            maskllm.keep_sparse(model)
            peft.get_peft_model(model, config())
        else:
            maskllm.keep_sparse(peft.get_peft_model(model, config()))


def test_an_adapter_that_was_loaded_without_the_hold_is_refused_and_left_whole(sparse, tokenizer, tmp_path):
    maskllm.keep_sparse(model := load(sparse / "tied"))
    logits = train(add_adapter(model, lora()))
    model.save_pretrained(tmp_path / "adapter")
    again, mask = load(tmp_path / "adapter"), maskllm.load_mask(sparse / "tied")
    with pytest.raises(maskllm.UserError, match="again after you load it"):
        maskllm.export(again, tokenizer, mask, tmp_path / "out")
    maskllm.export(again, tokenizer, maskllm.keep_sparse(again), tmp_path / "out")
    assert_is(load(tmp_path / "out"), logits, sparse / "tied")


def test_prune_merges_an_adapter_first(tiny_llama, tokenizer, tmp_path):
    train(model := peft.get_peft_model(load(tiny_llama), lora()))
    expected = copy.deepcopy(model).merge_and_unload()
    (mask := maskllm.prune(model, method="magnitude")).apply(expected)
    maskllm.export(model, tokenizer, mask, tmp_path)
    assert torch.equal(load(tmp_path)(IDS).logits, expected(IDS).logits)


def test_a_fine_tune_may_be_saved_over_its_export(sparse, tokenizer, tmp_path):
    folder = shutil.copytree(sparse / "tied", tmp_path / "own")
    mask = maskllm.keep_sparse(model := load(folder))
    logits = train(model)
    model.save_pretrained(folder)
    maskllm.export(model, tokenizer, mask, tmp_path / "tuned")
    assert_is(load(tmp_path / "tuned"), logits, sparse / "tied")
    with pytest.raises(maskllm.UserError, match=r"fine-tune over it, say, delete its maskllm\.json"):
        maskllm.keep_sparse(load(folder))
    (folder / "maskllm.json").unlink()
    assert maskllm.keep_sparse(load(folder)).fingerprint() == mask.fingerprint()
