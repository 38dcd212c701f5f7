"""`maskllm prune`: a one-shot mask, and the model with it applied."""

import shlex

from maskllm.config import Config
from maskllm.io.storage import Location
from maskllm.pipeline.pruning import prune_to_folder
from ray_jobs.cluster.dispatch import dispatch
from ray_jobs.commands import Result
from ray_jobs.commands.export import require_visible


def main(config: Config) -> Result:
    data, weights = dispatch(prune_to_folder, config)
    require_visible(Location(data["mask"]))
    method = data["method"] + " with its weight update" * data["weights_changed"]
    lines = [
        f"Pruned {data['layers']} of {data['layers'] + len(data['dense_layers'])} layers ({data['pattern']}, "
        f"{method}): {data['sparsity']:.1%} of the blocks' {weights:,} weights are removed.",
        *data["notes"],
        f"Mask:  {data['mask']}",
        f"Model: {data['model']}",
        f"Next:  maskllm eval --model {shlex.quote(data['model'])} --data HELD_OUT_TEXT",
    ]
    return Result(data, "\n".join(lines))
