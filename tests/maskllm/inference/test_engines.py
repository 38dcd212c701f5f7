import json
import math
import os
import sys
from collections import Counter
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

from maskllm.config.generate import GenerationOptions
from maskllm.errors import UserError
from maskllm.generation.job import GenerationJob
from maskllm.generation.part_writer import PartWriter
from maskllm.inference.engine_sizes import GIB, EngineSizes
from maskllm.inference.engines import engine_for, engines_per_gpu, open_engine, require_room, takes_vllm
from maskllm.inference.replies import Decoding, Prompt
from maskllm.inference.vllm_engine import OnVllm, batch_settings
from support.models import tiny_model, tiny_tokenizer
from support.runs import started

needs_vllm = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
START, ASKED, END = 1, 70, 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model that would end every text at its start token."""
    folder, model = tmp_path_factory.mktemp("model"), tiny_model(head_dim=32)  # the smallest that vLLM takes
    model.lm_head.weight.mul_(25)  # so that some tokens are far likelier than others
    hidden = model.model(torch.tensor([[START], [ASKED]])).last_hidden_state[:, 0]
    model.lm_head.weight[END] = torch.linalg.pinv(hidden) @ torch.tensor([60.0, -60.0])
    assert model(torch.tensor([[START]])).logits[0, 0].softmax(-1)[END] > 0.999999
    model.generation_config.update(do_sample=True, top_k=2)  # which must not narrow the text
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def observed(model, engine, split=1):
    options = GenerationOptions(model=model, engine=engine, device="cpu", tensor_parallel=split)
    writer = PartWriter(GenerationJob(options, 16, 64, [], documents=10))
    with closing(writer.engine) as opened:
        assert engine != "vllm" or len(opened.llm.collective_rpc(id)) == split

        def sample(count, limit, seed, temperature=1.0):
            replies = opened([Prompt(ids=[ASKED])] * count, limit, Decoding(temperature, seed))
            return [[*reply.ids, *reply.ending] for reply in replies]

        (ended,) = opened([Prompt(ids=[START])], 4)
        assert (ended.ids, ended.stopped, list(ended.ending)) == ([], True, [END])
        assert writer(0).documents == 10
        found = [sample(1000, 1, 0), *(sample(8, 8, seed) for seed in (1, 1, 2)), sample(4, 4, 0, 0.0)]
    assert "VLLM_ENABLE_V1_MULTIPROCESSING" not in os.environ
    return found


def require_stock_samples(folder, many, first, again, other, greedy):
    assert first == again != other
    model, ids = AutoModelForCausalLM.from_pretrained(folder), torch.tensor([[ASKED]])
    assert greedy == model.generate(ids, do_sample=False, max_new_tokens=4)[:, 1:].tolist() * 4
    counts = Counter(ids[0] for ids in many)
    expected = model(ids).logits[0, -1].softmax(-1)
    for share, token in zip(*expected.detach().topk(5), strict=True):
        assert counts[int(token)] / 1000 == pytest.approx(share.item(), abs=4 * math.sqrt(share / 1000))


def test_samples_are_seeded_and_follow_stock_transformers_distribution(folder):
    require_stock_samples(folder, *observed(folder, "transformers"))


def test_an_engine_that_does_not_start_leaves_the_environment_as_it_was(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    options = GenerationOptions(model=folder, device="cpu")
    open_engine(options, 16, 1).close()  # libraries set variables as they are first imported
    before = dict(os.environ)
    with pytest.raises(UserError, match="vLLM did not start"):
        OnVllm(options, 16, 1)
    assert dict(os.environ) == before


def choices_by_vllm(scratch):
    """These import vLLM, so they share its process."""
    engines = []
    for family in ("gpt_neo", "gpt_neox", "llama"):
        AutoConfig.for_model(family).save_pretrained(Path(scratch, family))
        engines.append(engine_for(GenerationOptions(model=f"{scratch}/{family}"), gpu=True))
    AutoConfig.for_model("jamba", architectures=["JambaForCausalLM"]).save_pretrained(Path(scratch, "jamba"))
    return engines, on_a_gpu(f"{scratch}/jamba")["compilation_config"]["cudagraph_mode"]


def on_a_gpu(model):
    """The settings, once vLLM's own classes have accepted them."""
    from vllm.config import CompilationConfig, KernelConfig

    settings = batch_settings(GenerationOptions(model=model), 100, 20, 500 * GIB, 800 * GIB)
    CompilationConfig(**settings["compilation_config"]), KernelConfig(**settings.get("kernel_config", {}))
    assert settings["kv_cache_memory_bytes"] < GIB and settings["max_num_seqs"] == 20
    long = batch_settings(GenerationOptions(model=model), 100, 100_000, 500 * GIB, 800 * GIB)
    assert "mode" not in long["compilation_config"]  # so it is compiled
    return settings


def graphs_of_a_packed_export(scratch):
    """Asked before any engine has started, and so before vLLM has loaded our plugin by itself."""
    entry = {"quant_method": "maskllm", "version": 2, "format": "packed", "head": None, "modules": []}
    config = AutoConfig.for_model("llama", architectures=["LlamaForCausalLM"], quantization_config=entry)
    config.save_pretrained(Path(scratch, "packed"))
    return on_a_gpu(f"{scratch}/packed")["compilation_config"]["cudagraph_capture_sizes"]


IN_TURN = f"""
import json, runpy, sys
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
tests, (model, scratch) = runpy.run_path({__file__!r}), sys.argv[1:]
assert tests["graphs_of_a_packed_export"](scratch) == [1, 4, 16, 20]
found = [tests["observed"](model, "vllm", split) for split in (1, 2)]
json.dump([found, *tests["choices_by_vllm"](scratch)], open(f"{{scratch}}/found.json", "w"))
"""


@needs_vllm
@pytest.mark.slow
def test_two_vllm_engines_in_turn_do_the_same_and_vllm_is_asked_only_for_what_it_can_do(folder, tmp_path):
    with started(
        [sys.executable, "-c", IN_TURN, folder, tmp_path]
    ) as sampling:  # it changes torch's settings
        assert sampling.wait().stdout == ""
    found, engines, graphs = json.loads((tmp_path / "found.json").read_text())
    for each in found:
        require_stock_samples(folder, *each)
    assert (engines, graphs) == (["transformers", "vllm", "vllm"], "PIECEWISE")


IN_TURN_ON_A_GPU = f"""
import sys, torch
from contextlib import closing
from maskllm.config.engine import EngineOptions
from maskllm.inference.engines import open_engine
from maskllm.inference.replies import Prompt
for _ in range(2):
    with closing(open_engine(EngineOptions(model=sys.argv[1], engine="vllm"), 64, 4)) as engine:
        print(engine([Prompt(ids=[{ASKED}])] * 4, 2)[-1].ids)
        from vllm.platforms import current_platform
        # Some of the graphs' memory outlives them, as it does for a large model with expandable segments.
        with torch.cuda.graph(torch.cuda.CUDAGraph(), current_platform.get_global_graph_pool()):
            kept = torch.ones(1, device="cuda")
"""


@needs_vllm
@pytest.mark.gpu
def test_on_a_gpu_an_engine_records_its_graphs_after_another_has_closed(folder):
    model, asked = AutoModelForCausalLM.from_pretrained(folder), torch.tensor([[ASKED]])
    expected = model.generate(asked, do_sample=False, max_new_tokens=2)[0, 1:].tolist()
    with started([sys.executable, "-c", IN_TURN_ON_A_GPU, folder]) as asking:
        assert list(map(json.loads, asking.wait().stdout.splitlines())) == [expected] * 2


@needs_vllm
def test_a_model_that_is_larger_than_one_gpu_is_split_by_vllm_or_goes_by_blocks(tmp_path, monkeypatch):
    LlamaConfig(num_key_value_heads=8).save_pretrained(tmp_path)  # 11.1 GiB
    require_room(GenerationOptions(model=str(tmp_path), tensor_parallel=4), 4 << 30)
    # vLLM cuts the eight key/value heads into equal parts, so 6 GPUs count as 2.
    for options in ({"engine": "vllm"}, {"tensor_parallel": 6}):
        with pytest.raises(UserError, match="Use --tensor-parallel 4"):
            require_room(GenerationOptions(model=str(tmp_path), **options), 4 << 30)
    for gibs, split, expected in ((4, 1, False), (4, 4, True), (16, 1, True)):
        monkeypatch.setattr("maskllm.inference.engines.gpu_capacity", lambda _, size=gibs << 30: size)
        options = GenerationOptions(model=str(tmp_path), tensor_parallel=split)
        assert takes_vllm(options, torch.device("cuda")) == expected


@needs_vllm
@pytest.mark.parametrize(
    ("shape", "gibs", "options", "engines"),
    [
        ((576, 1536, 30, 9, 3), 79, {}, 4),  # SmolLM2-135M
        ((576, 1536, 30, 9, 3), 23, {}, 1),
        ((576, 1536, 30, 9, 3), 79, {"engine": "transformers"}, 1),
        ((576, 1536, 30, 9, 3), 79, {"tensor_parallel": 3}, 1),
        ((960, 2560, 32, 15, 5), 79, {}, 2),  # SmolLM2-360M
        ((2048, 8192, 24, 32, 32), 79, {}, 1),  # SmolLM2-1.7B, whose full batch is larger than the GPU
    ],
)
def test_only_engines_with_room_for_full_batches_share_a_gpu(tmp_path, shape, gibs, options, engines):
    names = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
    )
    LlamaConfig(**dict(zip(names, shape, strict=True))).save_pretrained(tmp_path)
    assert engines_per_gpu(GenerationOptions(model=str(tmp_path), **options), gibs << 30) == engines


def test_the_cache_is_what_the_requests_can_fill_as_far_as_it_pays_and_fits():
    small, large = EngineSizes(GIB // 2, 1 << 15), EngineSizes(16 * GIB, 1 << 17)
    assert large.cache(512, 256, 79 * GIB) == 256 * 512 << 17
    assert large.cache(512, 256, 79 * GIB, gpus=2) == 256 * 512 << 16
    assert small.cache(1024, 4096, 79 * GIB) == small.cache(1024, 4096, 139 * GIB) == 8 * GIB
    assert 40 * GIB < large.cache(1024, 4096, 79 * GIB) < (79 - 16 - 8) * GIB
    assert 32_768 << 17 < large.cache(32_768, 4096, 22 * GIB) < 6 * GIB  # never less than one request
    with pytest.raises(UserError, match=r"needs 20.4 GiB on a GPU, and 18.0 GiB are free"):
        large.cache(32_768, 1, 18 * GIB)


def test_a_quantised_model_counts_by_its_files(tmp_path):
    LlamaConfig(quantization_config={"quant_method": "awq"}).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(bytes(1000))
    assert EngineSizes.of(GenerationOptions(model=str(tmp_path))) == (1000, 2 * 2 * 32 * 4096)
