"""Every model family, from one-shot pruning through learning to an export that stock transformers loads."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

from maskllm import oneshot
from maskllm.config import Config
from maskllm.data import Splits, token_samples
from maskllm.exports.write import export_model
from maskllm.learning import Prior, learn
from maskllm.masks import load_mask
from maskllm.model.layers import prunable_layers
from maskllm.model.loading import load_model
from support.models import FAMILIES, english, save_tiny_model

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def splits(tokenizer):
    # Validation is the training text, so that a few steps are sure to beat the prior.
    samples = token_samples(tokenizer(english()[:2000]).input_ids[: 2 * 32], 32, None)
    return Splits(token_samples(samples.batch(0, 2).input_ids.flatten().numpy(), 32, 0), samples, samples)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in FAMILIES),
        ("gpt2", {"pattern": "1:4"}),
        ("mixtral", {"pattern": "4:8"}),
        ("llama", {"keep_dense": ["k_proj", "layers.1.mlp"]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "".join(value),
)
def test_prune_learn_export_and_reload(tmp_path, tokenizer, splits, family, changes):
    source = save_tiny_model(tmp_path / "dense", family)
    config = Config(model=source, device="cpu", steps=8, batch_size=2, loss="next-token", **changes)
    kept, group = map(int, config.pattern.split(":"))
    dense = load_model(config)
    prior = oneshot.prune(copy.deepcopy(dense), splits.train, config, CPU).mask

    learned = learn(load_model(config), splits, Prior(prior), config)
    assert learned.best_loss < learned.history[0].validation_loss
    learned.mask.save(tmp_path / "mask.safetensors")
    mask = load_mask(tmp_path)
    assert mask.names == prior.names and mask.fingerprint() != prior.fingerprint()
    assert len(prunable_layers(dense)) - len(mask.names) == (5 if config.keep_dense else 0)
    export_model(load_model(config), tokenizer, mask, tmp_path / "sparse")

    sparse, info = AutoModelForCausalLM.from_pretrained(tmp_path / "sparse", output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    for name, weight in dense.named_parameters():
        assert torch.equal(sparse.get_parameter(name), weight * mask[name] if name in mask else weight)
    for name in mask.names:
        weight = sparse.get_parameter(name).T if family == "gpt2" else sparse.get_parameter(name)
        assert (weight.unflatten(-1, (-1, group)).count_nonzero(-1) == kept).all()
    ids = splits.validation.batch(0, 2).input_ids
    assert sparse(ids, labels=ids).loss.item() == pytest.approx(learned.best_loss, rel=1e-4)
