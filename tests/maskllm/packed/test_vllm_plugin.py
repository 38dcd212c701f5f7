"""Both engines on the rounded formats. The server's tests have the 16-bit one."""

import copy
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from maskllm.exports import export_model
from maskllm.model.weight_format import FP8, round_activations, weight_format
from support.models import tiny_model
from support.serving import VLLM_ENVIRONMENT, loaded, prompt_logprobs, with_shadows
from support.sparse import random_mask

FORMATS = INT4, FP8_DYNAMIC = "packed-int4", "packed-fp8-dynamic"
IDS = list(range(40, 400, 23))


def rounded_export(folder, format, tokenizer):
    """Write the export, and return a plain model with rounded weights that should compute the same."""
    # vLLM pads this vocabulary, and cuts the MLP into two shards of two int4 groups.
    model = tiny_model(
        "qwen2", hidden_size=128, intermediate_size=256, vocab_size=520, initializer_range=0.15
    )
    for name, parameter in model.named_parameters():
        if name.endswith(("_proj.weight", "lm_head.weight")):  # so that neighbouring rows have other scales
            parameter.mul_(2.0 ** -torch.randint(4, (len(parameter), 1)))
        elif name.endswith(".bias"):
            parameter.normal_()
    mask, plain = random_mask(model), copy.deepcopy(model)
    export_model(model, tokenizer, mask, folder, format.name, fp8_head=True)
    for layer in mask.layers(plain):
        layer.weight.copy_(format.round(layer.weight * mask[layer.name]))
        if format.rounds_activations:
            layer.module.register_forward_pre_hook(lambda _, inputs: round_activations(inputs[0]))
    plain.lm_head.weight.copy_(FP8.round(plain.lm_head.weight))
    return plain


@torch.no_grad()
def logprobs(plain):
    found = plain(torch.tensor([IDS])).logits[0].log_softmax(-1)[range(len(IDS) - 1), IDS[1:]]
    return pytest.approx(found.tolist(), abs=1e-3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("exports")


@pytest.fixture(scope="module")
def oracles(folder, tokenizer):
    return {name: rounded_export(folder / name, weight_format(name), tokenizer) for name in FORMATS}


@pytest.mark.parametrize("format", FORMATS)
def test_the_transformers_engine_answers_from_a_rounded_export(folder, oracles, format):
    assert prompt_logprobs(loaded(folder / format), IDS) == logprobs(oracles[format])


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed")
def test_stock_vllm_fuses_and_shards_exports_with_an_adapter_or_as_a_draft(folder, oracles):
    lora = peft.LoraConfig(target_modules=["q_proj", "up_proj", "down_proj"], init_lora_weights=False)
    (adapted := peft.get_peft_model(copy.deepcopy(oracles[INT4]), lora)).save_pretrained(folder / "adapter")
    tensors = load_file(file := shutil.copytree(folder / INT4, folder / "damaged") / "model.safetensors")
    save_file({name: x.clone() for name, x in tensors.items() if name != "model.norm.weight"}, file)
    names = {"model": INT4, "draft": FP8_DYNAMIC, "adapter": "adapter", "damaged": "damaged", "out": "found"}
    job = json.dumps({key: str(folder / name) for key, name in names.items()} | {"ids": IDS})
    command = [sys.executable, "-P", Path(__file__).with_name("split_vllm.py"), job]
    path = os.pathsep.join(
        [str(with_shadows(folder, "serve")), os.environ["PYTHONPATH"]]
    )  # a script's folder
    env = os.environ | VLLM_ENVIRONMENT | {"PYTHONPATH": path}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "maskllm packed layers run on" in done.stdout
    assert not (folder / "ran").exists()
    found = json.loads((folder / "found").read_text())
    assert found["model"] == logprobs(oracles[INT4])
    assert found["adapted"] == logprobs(adapted) != found["model"]
    assert found["draft"] == logprobs(oracles[FP8_DYNAMIC]) != found["model"]
    assert set(found["shares_head"]) == {False}
    assert "the export is damaged" in found["damaged"]
