"""Stock `vllm serve` on packed exports."""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from maskllm.exports import export_model
from maskllm.packed import unpack_model
from support.models import tiny_model
from support.ray import free_port
from support.serving import launch
from support.sparse import random_mask

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed")


def stock_vllm(model):
    """With tensor parallelism, unless there is just one GPU."""
    port, shards = free_port(), 1 if torch.cuda.device_count() == 1 else 2
    command = [Path(sys.executable).parent / "vllm", "serve", model, "--host", "127.0.0.1", "--port", port]
    command += ["--tensor-parallel-size", shards, "--dtype", "float32", "--enforce-eager"]
    command += ["--max-model-len", 256, "--kv-cache-memory-bytes", 1 << 25]
    return launch(command, port, {"VLLM_CPU_OMP_THREADS_BIND": "nobind"})


def test_vllm_writes_what_transformers_writes_on_the_plain_export(packed, stock, tokenizer):
    ids = tokenizer.encode("The assert statement is a convenient way")
    expected = stock.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0]
    with stock_vllm(packed) as server:
        body = {"prompt": ids, "max_tokens": 12, "temperature": 0, "echo": True, "logprobs": 0}
        (choice,) = server.post("/v1/completions", **body, return_token_ids=True)["choices"]
        assert "maskllm packed layers run on" in server.log()
    assert ids + choice["token_ids"] == expected.tolist()
    logprobs = stock(expected[None]).logits[0].log_softmax(-1)[range(len(expected) - 1), expected[1:]]
    assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(logprobs.tolist(), abs=1e-3)


def test_vllm_fuses_and_shards_fp8_values_with_their_scales(tokenizer, tmp_path):
    model = tiny_model("qwen2", hidden_size=128, initializer_range=0.15)
    for name, parameter in model.named_parameters():
        if name.endswith("_proj.weight"):  # so that neighbouring rows have different scales
            parameter.mul_(2.0 ** -torch.randint(4, (len(parameter), 1)))
        elif name.endswith(".bias"):
            parameter.normal_()
    export_model(model, tokenizer, random_mask(model), tmp_path, "packed-fp8")
    unpack_model(plain := AutoModelForCausalLM.from_pretrained(tmp_path))
    ids = torch.tensor(tokenizer.encode("The assert statement is a convenient way"))
    expected = plain(ids[None]).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]

    with stock_vllm(tmp_path) as server:
        reply = server.post("/v1/completions", prompt=ids.tolist(), max_tokens=1, echo=True, logprobs=0)
    found = reply["choices"][0]["logprobs"]["token_logprobs"][1:-1]
    assert found == pytest.approx(expected.tolist(), abs=1e-3)
