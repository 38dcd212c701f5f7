"""What a run takes in memory and time, from the model's shapes alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from maskllm.learning.loss import chunk_tokens
from maskllm.learning.recipes import Recipe
from maskllm.model.layers import Layer, decoder_blocks
from maskllm.model.patterns import Pattern

GIB = 1 << 30
# The rate of a compiled step of Llama-2-7B's shapes on an H100, by the count in `Shape.flops_per_token`.
H100_FLOPS = 555e12


@dataclass(frozen=True)
class Shape:
    pruned: int  # weights
    dense_in_blocks: int
    outside_blocks: int
    active: int  # the blocks' weights that one token meets; a mixture of experts has more than these
    blocks: int
    hidden: int
    vocabulary: int
    block_values: int  # what a block's projections put out for each token
    widest: int  # the widest input of a projection, times the experts that a token goes to

    @classmethod
    def of(cls, model: Any, every: Sequence[Layer], pruned: Sequence[Layer]) -> "Shape":
        config, blocks = model.config.get_text_config(), decoder_blocks(model)
        routed = getattr(config, "num_experts_per_tok", None) or 1

        def uses(layer: Layer) -> int:
            return routed if layer.weight.ndim == 3 else 1

        def size(layer: Layer) -> int:
            return math.prod(layer.weight.shape[-2:]) * uses(layer)

        in_blocks = sum(p.numel() for block in blocks for p in block.parameters())
        count = sum(layer.weight.numel() for layer in pruned)
        return cls(
            pruned=count,
            dense_in_blocks=in_blocks - count,
            outside_blocks=sum(p.numel() for p in model.parameters()) - in_blocks,
            active=sum(map(size, every)),
            blocks=len(blocks),
            hidden=getattr(config, "hidden_size", None) or every[0].inputs,
            vocabulary=config.vocab_size,
            block_values=sum(size(layer) // layer.inputs for layer in every) // len(blocks),
            widest=max(layer.inputs * uses(layer) for layer in every),
        )

    def flops_per_token(self, seq_len: int, recompute: int, recipe: Recipe) -> float:
        """Matrix products only. Attention is causal, and a frozen head needs no gradient of its own."""
        distill, trained_head = recipe.loss == "distill", bool(recipe.embedding_learning_rate)
        blocks = 2 * self.active + 2 * seq_len * self.hidden * self.blocks
        head = 2 * self.hidden * self.vocabulary
        return blocks * (3 + distill + recompute / self.blocks) + head * (2 + distill + trained_head)

    def embedding_bytes(self, workers: int, itemsize: int) -> float:
        """To train them: the teacher's copy, a gradient and two passing ones, and a share of Adam's state."""
        copies = 2 * self.outside_blocks + 2 * self.hidden * self.vocabulary
        return copies * itemsize + self.outside_blocks * trained_bytes_per_weight(itemsize) / workers

    def activation_bytes(
        self, tokens: int, recompute: int, split: int, compiled: bool, itemsize: int
    ) -> float:
        # A block keeps its projections' outputs and inputs. Tensor parallelism leaves four of them whole.
        kept = 4 * self.hidden + (self.block_values - self.hidden + self.widest) / split
        if not compiled:
            kept += 5 * self.hidden + self.widest / split  # float32 norms, and the activation's own output
        stored = (self.blocks - recompute) * kept + (recompute + 4) * self.hidden
        working = kept * (1.5 if recompute == self.blocks else 0.5)
        logits = min(chunk_tokens(self.vocabulary, on_gpu=True), tokens) * self.vocabulary
        return tokens * (stored + working) * itemsize + logits * (8 if compiled else 24)


def trained_bytes_per_weight(itemsize: int) -> int:
    """A float32 copy, and Adam's two moments in the type that the model computes in."""
    return 4 + 2 * itemsize


def saved_bytes_per_weight(recipe: Recipe, pattern: Pattern) -> float:
    """The lasting state of the mask."""
    logits = {
        "lean": 2 + 2 / pattern.group + bool(recipe.momentum),
        "lean-fp32": 4 + 4 / pattern.group + 4 * bool(recipe.momentum),
        "full": 12 * math.comb(pattern.group, pattern.kept) / pattern.group,
    }[recipe.state]
    return logits if recipe.has_logits else 1 / pattern.group


def scratch_bytes_per_weight(recipe: Recipe, pattern: Pattern, update_weights: bool, rounds: int) -> float:
    """The float32 gradients that the optimizer keeps beside the model's."""
    in_place = not recipe.has_logits or (recipe.state == "lean" and rounds == 1)
    per_group = math.comb(pattern.group, pattern.kept) if recipe.state == "full" else pattern.group
    return (0 if in_place else 4 * per_group / pattern.group) + 4 * (update_weights and rounds > 1)
