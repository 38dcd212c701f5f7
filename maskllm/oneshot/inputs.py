"""How large each input of each layer is in the dense model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from maskllm.data import Samples
from maskllm.layers import Layer, decoder_blocks
from maskllm.oneshot.replay import NotAChain, Replay, Workspace
from maskllm.oneshot.statistics import collect

WINDOWS = 16  # a norm needs far less text than a Hessian


@torch.no_grad()
def input_sizes(
    model: Any, layers: Sequence[Layer], samples: Samples, device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    """By weight name, norms [in] or [experts, in] on the CPU; none if the blocks cannot be run one by one."""
    workspace, sizes = Workspace.of(layers[0].weight.dtype, device, dtype), {}
    batches = (samples.batch(index, 1) for index in range(min(WINDOWS, len(samples))))
    try:
        replay = Replay(model.eval(), batches, workspace)
    except NotAChain:
        return {}
    for index, block in enumerate(decoder_blocks(model)[: layers[-1].block + 1]):
        own = [layer for layer in layers if layer.block == index]
        with workspace.scratch_copy(block):
            moments = collect(replay, index, own, full=False) if own else {}
            replay.advance(index)
        for layer in own:
            norms = torch.ones(*layer.weight.shape[:-2], layer.inputs)  # for an expert that saw no token
            for expert, row in enumerate(norms.view(-1, layer.inputs)):
                if seen := moments.get((layer.name, expert)):
                    row.copy_(seen.sums.sqrt())
            sizes[layer.name] = norms
    return sizes
