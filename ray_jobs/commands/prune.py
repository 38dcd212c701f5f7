"""`maskllm prune`: a one-shot mask, and the model with it applied."""

import shlex

from maskllm.config import Config
from maskllm.errors import UserError
from maskllm.io.storage import Location
from maskllm.pipeline.pruning import prune_to_folder
from ray_jobs.cluster.dispatch import dispatch
from ray_jobs.commands import Result


def main(config: Config) -> Result:
    data, weights = dispatch(prune_to_folder, config)
    if not Location(data["mask"]).exists():
        raise UserError(
            f"The result is in {config.out} on the worker alone: this node does not see it. Give an --out on "
            "shared storage, or an s3:// or gs:// URL."
        )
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
