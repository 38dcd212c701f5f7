"""Both engines on the rounded formats. test_contract.py has the 16-bit one, in both engines."""

import asyncio
import copy
import importlib.util
from contextlib import closing

import pytest
import torch

from maskllm.exports import export_model
from maskllm.model.weight_format import FP8, round_activations, weight_format
from serve.engines.base import Sampling
from support.models import tiny_model
from support.serving import loaded, stock_vllm
from support.sparse import random_mask

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed")


@pytest.fixture(scope="module", params=["packed-fp8-dynamic", "packed-int4"])
def exported(request, tokenizer, tmp_path_factory):
    """A folder, a prompt, and the log-probabilities that a plain model with rounded weights gives it."""
    # vLLM pads this vocabulary, and cuts the MLP into two shards of two int4 groups.
    model = tiny_model(
        "qwen2", hidden_size=128, intermediate_size=256, vocab_size=520, initializer_range=0.15
    )
    for name, parameter in model.named_parameters():
        if name.endswith(("_proj.weight", "lm_head.weight")):  # so that neighbouring rows have other scales
            parameter.mul_(2.0 ** -torch.randint(4, (len(parameter), 1)))
        elif name.endswith(".bias"):
            parameter.normal_()
    format, mask, plain = weight_format(request.param), random_mask(model), copy.deepcopy(model)
    export_model(
        model, tokenizer, mask, folder := tmp_path_factory.mktemp("export"), format.name, fp8_head=True
    )
    for layer in mask.layers(plain):
        layer.weight.copy_(format.round(layer.weight * mask[layer.name]))
        if format.rounds_activations:
            layer.module.register_forward_pre_hook(lambda _, inputs: round_activations(inputs[0]))
    plain.lm_head.weight.copy_(FP8.round(plain.lm_head.weight))
    ids = torch.tensor(tokenizer.encode("The assert statement is a convenient way"))
    return (
        folder,
        ids.tolist(),
        plain(ids[None]).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist(),
    )


def logprobs(server, ids):
    reply = server.post("/v1/completions", prompt=ids, max_tokens=1, echo=True, logprobs=0)
    return reply["choices"][0]["logprobs"]["token_logprobs"][1:-1]


def test_stock_vllm_fuses_and_shards_a_rounded_export(exported):
    folder, ids, expected = exported
    shards = 1 if torch.cuda.device_count() == 1 else 2
    with stock_vllm(folder, "--tensor-parallel-size", shards, "--max-model-len", 256) as server:
        assert logprobs(server, ids) == pytest.approx(expected, abs=1e-3)
        assert "maskllm packed layers run on" in server.log()


def test_the_transformers_engine_answers_from_a_rounded_export(exported):
    folder, ids, expected = exported
    engine = loaded(folder).engine

    async def scores():
        steps = engine.generate(ids, Sampling(max_tokens=1, logprobs=0, score_prompt=True))
        return [token.logprob async for step in steps for token in step.prompt]

    with closing(engine):
        assert asyncio.run(scores()) == pytest.approx(expected, abs=1e-3)
