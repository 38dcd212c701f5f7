"""Which models can be learned by blocks."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from maskllm.data import Batch
from maskllm.errors import UserError
from maskllm.model.layers import Layer, decoder_blocks, text_decoder
from maskllm.model.replay import NotAChain, Replay, Workspace


def require_chain(model: Any, layers: Sequence[Layer], example: Batch) -> None:
    """What a block learns must serve that block alone, and only once."""
    blocks, calls = decoder_blocks(model), list[Tensor]()

    def note(states: Tensor) -> Tensor:
        calls.append(states)
        return states

    users = Counter(id(weight) for block in blocks for weight in block.parameters())
    with suppress(NotAChain):
        replay = Replay(model, [example], Workspace(model.device, model.dtype, model.dtype))
        with replay.skipping_blocks(note):
            text_decoder(model)(input_ids=example.input_ids[:, :2].to(model.device), use_cache=False)
        if len(calls) <= len(blocks) and all(users[id(layer.weight)] == 1 for layer in layers):
            return
    raise UserError(
        f"{type(model).__name__} uses a block or its weights more than once, or does not simply pass each "
        "block's output to the next, so it cannot be learned by blocks. Use --recipe graded."
    )
