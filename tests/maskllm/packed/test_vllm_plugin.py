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
from transformers import AutoModelForCausalLM

from maskllm.exports.write import export_model
from maskllm.inference.vllm_settings import server_graphs
from maskllm.model.weight_format import FP8, round_activations, weight_format
from support.models import tiny_model
from support.packed import as_vllm_rounds, plain_twin, tiny_mixture
from support.serving import LOOPBACK, VLLM_ENVIRONMENT, loaded, prompt_logprobs, with_shadows
from support.sparse import random_mask

FORMATS = INT4, FP8_DYNAMIC = "packed-int4", "packed-fp8-dynamic"
IDS = list(range(40, 400, 23))
# The family, the format, the layers that stay dense, and whether ranks hold whole experts.
MIXTURES = [
    ("mixtral", INT4, ["self_attn"], False),
    ("granitemoe", "packed-fp8", [], False),
    ("qwen3_moe", FP8_DYNAMIC, ["k_proj"], True),
    ("granitemoe", INT4, ["layers.0"], True),
]


def mixture(folder, family, format, dense, whole_experts, x, tokenizer):
    """Write the export. Returns the arguments of `run_experts`, and what it should find."""
    tiny_mixture(family).save_pretrained(folder / "dense")
    model = AutoModelForCausalLM.from_pretrained(folder / "dense").requires_grad_(False)
    twin = plain_twin(model, mask := random_mask(model, dense), format, dense)
    export_model(model, tokenizer, mask, folder / "packed", format)
    block = f"model.layers.0.{'mlp' if family == 'qwen3_moe' else 'block_sparse_moe'}"
    expected = twin.get_submodule(block.replace("block_sparse_moe", "mlp") if family == "mixtral" else block)(
        x
    )
    return [str(folder / "packed"), block, whole_experts, x[0].tolist()], expected[0]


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
    plain.lm_head.register_forward_pre_hook(lambda _, inputs: as_vllm_rounds(inputs[0]))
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
def test_stock_vllm_fuses_and_shards_exports_with_an_adapter_or_as_a_draft(folder, oracles, tokenizer):
    lora = peft.LoraConfig(target_modules=["q_proj", "up_proj", "down_proj"], init_lora_weights=False)
    (adapted := peft.get_peft_model(copy.deepcopy(oracles[INT4]), lora)).save_pretrained(folder / "adapter")
    tensors = load_file(file := shutil.copytree(folder / INT4, folder / "damaged") / "model.safetensors")
    save_file({name: x.clone() for name, x in tensors.items() if name != "model.norm.weight"}, file)
    names = {"model": INT4, "draft": FP8_DYNAMIC, "adapter": "adapter", "damaged": "damaged", "out": "found"}
    x = torch.randn(1, 9, 128)
    mixtures = [mixture(folder / str(n), *case, x, tokenizer) for n, case in enumerate(MIXTURES)]
    more = {"ids": IDS, "mixtures": [case for case, _ in mixtures]}
    job = json.dumps({key: str(folder / name) for key, name in names.items()} | more)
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
    for ranks, (*_, whole_experts), (_, expected) in zip(found["mixtures"], MIXTURES, mixtures, strict=True):
        for rank in ranks:
            torch.testing.assert_close(torch.tensor(rank["output"]), expected, rtol=0, atol=1e-4)
            assert (rank["experts"], rank["padded"]) == (4 // len(ranks) if whole_experts else 4, False)


def run_in_graphs(prompts, folders, **changes):
    script = Path(__file__).with_name("graphed_vllm.py")
    done = subprocess.run(
        [sys.executable, "-P", script, json.dumps(prompts), json.dumps(changes), *folders],
        # nvcc would first have to build FlashInfer's sampler.
        env=os.environ
        | LOOPBACK
        | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed")
@pytest.mark.parametrize("width", [64, 128])  # FlashAttention plans a decoding step differently for each
def test_on_a_gpu_a_servers_graphs_are_right_for_prompts_among_replies(tmp_path, tokenizer, width):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": width, "max_position_embeddings": 256}
    model = tiny_model("llama", initializer_range=0.07, **sizes).bfloat16()
    twin = plain_twin(model, mask := random_mask(model), "packed").float()
    export_model(model, tokenizer, mask, tmp_path / "packed", "packed")
    # Chunks of these join the replies.
    lengths = [2, 200, 3, 1, 70, 5, 150, 2, 4, 30, 2, 100] * 3
    prompts = [torch.randint(3, model.config.vocab_size, (length,)).tolist() for length in lengths]
    changes = {"max_num_seqs": 256, "max_num_batched_tokens": 1024, "compilation_config": server_graphs(256)}
    assert "is not supported" not in run_in_graphs(prompts, [tmp_path / "packed"], **changes)
    for prompt, reply in zip(prompts, json.loads((tmp_path / "packed.json").read_text())[0], strict=True):
        ids, found = torch.tensor(reply).unbind(-1)
        logits = twin(torch.tensor([[*prompt, *ids.long()]])).logits[0, len(prompt) - 1 : -1]
        # bfloat16 alone costs about 0.03, and a wrong context 2.
        assert (found - logits.log_softmax(-1).gather(1, ids.long()[:, None])[:, 0]).abs().max() < 0.2


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed")
def test_on_a_gpu_dense_layers_run_on_vllms_kernels_beside_packed_experts_in_graphs(tmp_path, tokenizer):
    twins, prompts = {}, [IDS[:5], IDS[5:10], IDS[10:15]]
    for format, dense in (FP8_DYNAMIC, "fp8"), (INT4, "int4"):
        model = tiny_mixture("granitemoe", torch.bfloat16, hidden_size=256, initializer_range=0.07)
        mask = random_mask(model, ["layers.1"])
        twins[tmp_path / dense] = plain_twin(model, mask, format, ["layers.1."], dense).float()
        export_model(model, tokenizer, mask, tmp_path / dense, format, dense_layers=dense)
    assert "runs unpacked" not in run_in_graphs(prompts, twins)
    for folder, twin in twins.items():
        replies, methods = json.loads(folder.with_suffix(".json").read_text())
        ids, found = torch.tensor(replies).unbind(-1)
        logits = twin(torch.cat([torch.tensor(prompts), ids.long()], 1)).logits[:, 4:-1]
        expected = logits.log_softmax(-1).gather(2, ids.long()[..., None])[..., 0]
        # On the plain path FP8 activations cost 0.08 and int4 0.01. One matrix out of order costs 0.3.
        assert (found - expected).abs().median() < (0.16 if folder.name == "fp8" else 0.05), folder.name
        assert "PackedExpertsMethod" in methods and sum("CompressedTensors" in x for x in methods) == 2
