"""Runs jobs on groups of DeepSpeed workers: `layout_worker.py FOLDER '[[WORKERS, [JOB, ...]], ...]'`."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.multiprocessing

from maskllm.config.learn import LearnOptions
from maskllm.data import open_splits
from maskllm.io.storage import Location
from maskllm.learning import Interrupted, Prior, learn
from maskllm.model.loading import load_model
from support.data import options as options_for
from support.learning import english_splits, magnitude_mask
from support.models import with_sentinels


def run_job(
    folder, name, stop_at=None, start_scale=None, model="model", objective=None, data=None, **settings
):
    common = {"steps": 10, "batch_size": 6, "checkpoint_every": 100}
    options = LearnOptions(model=str(folder / model), **common | settings)
    model, steps = load_model(options), iter(range(1, 100))
    # Only the last worker is asked to stop; the others must follow.
    asked = not dist.is_initialized() or dist.get_rank() == options.workers - 1
    mask = magnitude_mask(model, smallest=True)
    weights = {key: model.get_parameter(key).detach() * start_scale for key in mask.names if start_scale}
    with suppress(Interrupted):
        learned = learn(
            model,
            open_splits(
                options_for(folder / (data or "text.txt"), objective=objective or "causal"),
                with_sentinels(),
                32,
            )
            if objective or data
            else english_splits(),
            Prior(mask, weights),
            options,
            distributed=dist.is_initialized(),
            checkpoints=Location(folder / name),
            should_stop=lambda: next(steps) == stop_at and asked,
        )
        if learned:
            learned.mask.save(folder / f"{name}.safetensors")
            torch.save(learned.weights, folder / f"{name}.pt")
            losses = [learned.history[0].validation_loss, learned.best_loss]
            (folder / f"{name}.json").write_text(json.dumps(losses))


def work(rank, folder, workers, jobs):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(workers), GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", f"file://{folder}/store-{jobs[0]['name']}", rank=rank, world_size=workers)
    for job in jobs:
        run_job(folder, workers=workers, **job)
    with patch("deepspeed.comm.custom_collective._build", return_value=None) as nvcc:
        sys.modules["deepspeed.comm.custom_collective"].initialize()  # as a pair of GPUs would
    assert not nvcc.called, "DeepSpeed would compile its extension"
    dist.barrier()
    # DeepSpeed keeps its groups alive, and a gloo thread that outlives the interpreter can abort the process.
    os._exit(0)


if __name__ == "__main__":
    # Importing takes longer than the jobs, so it is done once, and the workers are forked.
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed  # noqa: F401
    import transformers.models.llama.modeling_llama  # noqa: F401

    torch.set_num_threads(1)
    # Tracing through the collectives is what is tested here. Generating C++ for a CPU would add minutes.
    torch.compiler.set_stance(force_backend="aot_eager")
    for workers, jobs in json.loads(sys.argv[2]):
        torch.multiprocessing.start_processes(
            work, (Path(sys.argv[1]), workers, jobs), workers, start_method="fork"
        )
