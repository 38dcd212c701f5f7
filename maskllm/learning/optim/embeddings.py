"""Training the norms, the embeddings and the output head, which stay dense, beside the pruned weights."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from maskllm.learning.optim.mask_optimizer import FlatOptimizer
from maskllm.learning.parallel.flat_weights import FlatWeights
from maskllm.learning.recipes import Recipe
from maskllm.model.layers import Layer, decoder_blocks, text_decoder


def embedding_layers(model: Any, group: int) -> list[Layer]:
    """The tensors that `EmbeddingOptimizer` trains. Every worker holds all of each.

    A norm inside the attention is left out, since a tensor-parallel worker sees only its own heads there.
    """
    blocks = decoder_blocks(model)
    nested = {
        inner
        for block in blocks
        for part in block.children()
        for inner in part.modules()
        if inner is not part
    }
    modules = [
        module
        for module in text_decoder(model).modules()
        if module not in nested and (isinstance(module, nn.Embedding) or "Norm" in type(module).__name__)
    ]
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    layers = {
        id(parameter): Layer(names[id(parameter)], module, attribute, transposed=False, block=-1)
        for module in filter(None, (model.get_output_embeddings(), *modules))
        for attribute, parameter in module.named_parameters(recurse=False)
        if parameter.ndim and parameter.shape[-1] % group == 0
    }
    return list(layers.values())


class EmbeddingOptimizer(FlatOptimizer):
    """All workers divide the state among them, so `flat` has all of them as its data-parallel group."""

    def __init__(self, flat: FlatWeights, recipe: Recipe) -> None:
        super().__init__(flat, recipe, recipe.embedding_learning_rate, flat.owned(flat.gradient))
        assert self.updates is not None
        self.updates.scale_by_rows()

    def take(self, weights: Mapping[str, Tensor]) -> None:
        """Start from those of `weights` that are ours."""
        for piece in self.flat.layout.pieces:
            if piece.shard.name in weights:
                self.values[piece.span] = self.flat.groups_of(piece, weights[piece.shard.name])

    def write(self) -> None:
        """Give the model the trained values, and clear its gradients."""
        self.flat.owned(self.flat.masked).copy_(self.values)
        self.flat.ranks.data.share(self.flat.masked)
        self.flat.zero_grad()

    def step(self, closure: Any = None) -> Any:
        assert self.updates is not None
        if (workers := self.flat.ranks.data).size > 1:
            workers.sum(self.flat.gradient).div_(workers.size)
        self.updates.measure_gradient()
        super().step()
