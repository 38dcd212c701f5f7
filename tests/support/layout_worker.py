"""One of several DeepSpeed workers, which runs a list of jobs: `layout_worker.py FOLDER RANK WORKERS`."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist


def run_job(folder, name, stop_at=None, start_scale=None, **settings):
    from maskllm.config.learn import LearnOptions
    from maskllm.learning import Interrupted, Prior, learn
    from maskllm.models import load_model
    from maskllm.storage import Location
    from support.learning import english_splits, magnitude_mask

    common = {"steps": 10, "batch_size": 6, "checkpoint_every": 100}
    options = LearnOptions(model=str(folder / "model"), **common | settings)
    model, steps = load_model(options), iter(range(1, 100))
    # Only the last worker is asked to stop; the others must follow.
    asked = not dist.is_initialized() or dist.get_rank() == options.workers - 1
    mask = magnitude_mask(model, smallest=True)
    weights = {key: model.get_parameter(key).detach() * start_scale for key in mask.names if start_scale}
    with suppress(Interrupted):
        learned = learn(
            model,
            english_splits(),
            Prior(mask, weights),
            options,
            distributed=dist.is_initialized(),
            checkpoints=Location(folder / name),
            should_stop=lambda: next(steps) == stop_at and asked,
        )
        if learned:
            learned.mask.save(folder / f"{name}.safetensors")
            (folder / f"{name}.json").write_text(json.dumps([learned.prior_loss, learned.best_loss]))


if __name__ == "__main__":
    folder, rank, workers = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    sys.path[0] = str(Path(__file__).parents[1].parent)
    sys.path.append(str(Path(__file__).parents[1]))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(workers), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    jobs = json.loads(sys.argv[4])
    dist.init_process_group("gloo", f"file://{folder}/store-{jobs[0]['name']}", rank=rank, world_size=workers)
    for job in jobs:
        run_job(folder, workers=workers, **job)
    dist.barrier()
    # DeepSpeed keeps its groups alive, and a gloo thread that outlives the interpreter can abort the process.
    os._exit(0)
