"""One start of vLLM on two ranks, which scores a prompt in several ways. test_vllm_plugin.py runs it."""

import copy
import json
import sys
from functools import partial
from pathlib import Path

SETTINGS = {"dtype": "float32", "enforce_eager": True, "max_model_len": 256}


def take_layers_of_draft(folder, worker):
    """Load an export as vLLM loads a draft model, and put its packed layers into the running model."""
    from vllm.config import ModelConfig, replace, set_current_vllm_config
    from vllm.model_executor.model_loader import get_model
    from vllm.v1.worker.gpu.spec_decode.eagle.utils import _should_share

    config = replace(worker.vllm_config, model_config=ModelConfig(folder, **SETTINGS), quant_config=None)
    with set_current_vllm_config(worker.vllm_config):
        draft, running = get_model(vllm_config=config, prefix="draft_model"), worker.get_model()
    for name, layer in draft.named_modules():
        if name.endswith(("_proj", "lm_head")):
            has_lora = hasattr(running.get_submodule(name), "base_layer")
            running.set_submodule(name + ".base_layer" * has_lora, layer)
    draft.has_own_lm_head = True  # as an EAGLE draft says, whose head is dense
    return _should_share(draft, "has_own_lm_head", draft.model.embed_tokens, running.lm_head)


def run_experts(folder, block, whole_experts, x, worker):
    """Load an export, and return what its `block` of experts makes of x."""
    import torch
    from vllm.config import CompilationConfig, ModelConfig, replace, set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.model_loader import get_model

    parallel_state._EP = parallel_state.get_tp_group()  # as if the running model had experts too
    parallel = copy.copy(worker.vllm_config.parallel_config)
    parallel.enable_expert_parallel = whole_experts
    settings = {"parallel_config": parallel, "compilation_config": CompilationConfig(), "lora_config": None}
    config = replace(
        worker.vllm_config, model_config=ModelConfig(folder, **SETTINGS), quant_config=None, **settings
    )
    with set_current_vllm_config(config):
        block = get_model(vllm_config=config).get_submodule(block)
    x, experts = torch.tensor(x, device=worker.device), block.experts.routed_experts
    with set_forward_context(None, config):
        found = block(x)
    padding = torch.full((len(x), 2), -1, device=x.device)
    idle = experts.quant_method.apply(experts, x, torch.ones_like(x[:, :2]), padding)
    return {"output": found.tolist(), "experts": experts.local_num_experts, "padded": bool(idle.any())}


def main(model, adapter, draft, damaged, ids, mixtures, out):
    import torch
    import vllm
    from vllm.lora.request import LoRARequest

    def logprobs(lora=None):
        settings = vllm.SamplingParams(max_tokens=1, prompt_logprobs=0)
        (done,) = engine.generate({"prompt_token_ids": ids}, settings, lora_request=lora, use_tqdm=False)
        return [place[id].logprob for id, place in zip(ids[1:], done.prompt_logprobs[1:], strict=True)]

    found = {}
    try:
        vllm.LLM(damaged, **SETTINGS)
    except Exception as error:
        found["damaged"] = str(error)
    shards = 1 if torch.cuda.device_count() == 1 else 2
    engine = vllm.LLM(
        model, tensor_parallel_size=shards, enable_lora=True, kv_cache_memory_bytes=1 << 26, **SETTINGS
    )
    found |= {"model": logprobs(), "adapted": logprobs(LoRARequest("adapter", 1, adapter))}
    found["shares_head"] = engine.collective_rpc(partial(take_layers_of_draft, draft))
    found["mixtures"] = [engine.collective_rpc(partial(run_experts, *case)) for case in mixtures]
    Path(out).write_text(json.dumps(found | {"draft": logprobs()}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
