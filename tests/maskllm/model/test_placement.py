"""A model that visits its device a block at a time, against the same model as a whole."""

import pytest
import torch

import maskllm
from maskllm.config.common import ModelOptions
from maskllm.data import token_samples
from maskllm.evaluation.score import score
from maskllm.inference.replies import Decoding, Prompt
from maskllm.inference.transformers_engine import ByBlocks, InMemory
from maskllm.masks.load import apply_with_weights
from maskllm.model import placement
from maskllm.model.loading import load_model
from support.masks import make_mask
from support.models import VOCABULARY, tiny_model

on_each_device = pytest.mark.parametrize(
    "device", [torch.device("cpu"), pytest.param(torch.device("cuda", 0), marks=pytest.mark.gpu)], ids=str
)


def batches(count):
    samples = token_samples([n * n % VOCABULARY for n in range(count * 33)], 32)
    return [samples.batch(n, 1) for n in range(count)]


@on_each_device
@pytest.mark.parametrize("family", ["gemma2", "mixtral"])
def test_sampled_replies_are_those_of_the_whole_model(tokenizer, family, device):
    model, how = tiny_model(family, initializer_range=0.2), Decoding(temperature=1, seed=3)
    prompts = [Prompt(ids=list(range(5, 6 + 7 * n))) for n in range(4)]
    found = ByBlocks(model, tokenizer, device)(prompts, 12, how)
    assert model.device.type == "cpu" and len({tuple(reply.ids) for reply in found}) == 4
    assert found == InMemory(model.to(device), tokenizer, alone=True)(prompts, 12, how)


@on_each_device
def test_more_text_than_the_device_holds_is_scored_in_several_passes(monkeypatch, device):
    dense, sparse, trained = (tiny_model("mixtral", seed=seed) for seed in (0, 0, 1))
    mask, weights = make_mask(trained), dict(trained.named_parameters())
    mask.apply(whole := tiny_model("mixtral", seed=1))
    expected = score(whole.to(device), batches(7), 7, tiny_model("mixtral").to(device))

    hidden = 2 * 32 * 64 * 4  # bytes of a batch, for both models
    monkeypatch.setattr(placement, "spare_bytes", lambda _: 4 * 3 * hidden)
    groups, run_ahead = [], placement._run_ahead
    monkeypatch.setattr(placement, "_run_ahead", lambda x, own: groups.append(len(own)) or run_ahead(x, own))
    with placement.placed(dense, device, by_blocks=True), placement.placed(sparse, device, by_blocks=True):
        apply_with_weights(sparse, mask, weights)
        assert score(sparse, iter(batches(7)), 7, dense) == expected
    assert groups == [3, 3, 3, 3, 1, 1]
    for model, seed in ((sparse, 0), (trained, 1)):
        torch.testing.assert_close(model.state_dict(), tiny_model("mixtral", seed=seed).state_dict())


@on_each_device
def test_a_packed_model_leaves_nothing_on_the_device(tokenizer, tmp_path, device):
    model = tiny_model(dtype=torch.bfloat16, hidden_size=128, intermediate_size=256)
    maskllm.export(model, tokenizer, make_mask(model), tmp_path, format="packed-fp8")
    packed, whole = (load_model(ModelOptions(model=str(tmp_path))) for _ in range(2))
    before = [(x.device, x.data_ptr()) for x in packed.buffers()]
    for _ in range(2):
        with placement.placed(packed, device, by_blocks=True):
            assert score(packed, batches(2), 2) == score(whole.to(device), batches(2), 2)
        assert before == [(x.device, x.data_ptr()) for x in packed.buffers()]
