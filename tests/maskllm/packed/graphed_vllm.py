"""vLLM in CUDA graphs on each export in turn, the first one compiled too. test_vllm_plugin.py runs it."""

import json
import sys
from pathlib import Path


def methods(worker):
    return sorted(
        {type(x.quant_method).__name__ for x in worker.get_model().modules() if "quant_method" in vars(x)}
    )


def main(prompts, changes, *folders):
    import vllm

    engines = []  # one that ends takes the process groups of the next with it
    for folder in folders:
        plain = {} if folder == folders[0] else {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
        arguments = {
            "max_model_len": 256,
            "max_num_seqs": 4,
            "max_num_batched_tokens": 256,
            "kv_cache_memory_bytes": 1 << 26,
            "gpu_memory_utilization": 0.03,
            "compilation_config": {"cudagraph_capture_sizes": [4], **plain},  # three rows are padded to it
        }
        engines.append(engine := vllm.LLM(folder, **arguments | json.loads(changes)))
        settings = vllm.SamplingParams(max_tokens=32, logprobs=0, ignore_eos=True, seed=0)
        done = engine.generate([{"prompt_token_ids": ids} for ids in json.loads(prompts)], settings)
        replies = [[next(iter(x.items())) for x in each.outputs[0].logprobs] for each in done]
        found = [[(id, x.logprob) for id, x in reply] for reply in replies]
        Path(f"{folder}.json").write_text(json.dumps([found, engine.collective_rpc(methods)[0]]))


if __name__ == "__main__":
    main(*sys.argv[1:])
