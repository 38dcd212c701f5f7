"""What a run takes in memory and time, from the model's shapes alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from maskllm.learning.loss import chunk_tokens
from maskllm.learning.parallel.engine import BUCKET
from maskllm.learning.recipes import FEWEST_REFRESHES, LONGEST_REPLY, OWN_WINDOWS, TOKENS_AT_ONCE, Recipe
from maskllm.model.attention_sizes import attention_spans, cached_values, common_heads, repeated_values
from maskllm.model.layers import Layer, decoder_blocks
from maskllm.model.patterns import Pattern

GIB = 1 << 30
H100_BYTES = 2.5e12  # a second, of its memory
# These three are fitted to twelve compiled steps, of whole models and of blocks, from 135M to 70B.
H100_FLOPS = 760e12
OUTPUT_BYTES = 10.7  # that a pass moves for each output of a product, in what comes between the products
STEP_BYTES = 32  # that a step moves for each pruned weight, besides the products
BLOCK_SECONDS = 150e-6  # of the small kernels of a block that writes one token
SCORE_BYTES = 6  # of eager attention: a softmax in float32, and its copy in 16 bits. Some families keep less
CACHE_BYTES = 0.65e12  # a second, as replies are written. Fitted to SmolLM2-1.7B, with its batches' padding


@dataclass(frozen=True)
class Shape:
    pruned: int  # weights
    rounded: int  # dense weights that the format rounds, so that learning holds them twice
    dense_in_blocks: int
    in_experts: int
    pruned_beside_experts: int
    outside_blocks: int
    active: int  # the blocks' weights that one token meets; a mixture of experts has more than these
    routed: int  # experts that a token goes to
    blocks: int
    hidden: int
    vocabulary: int
    block_values: int  # what a block's projections put out for each token
    widest: int  # the widest input of a projection, times the experts that a token goes to
    cached: int  # the keys and values of a token
    repeated: float  # as `repeated_values`, in one block
    spans: tuple[float, ...]
    unfused_heads: int  # of a block, if transformers has only eager attention for the model

    @classmethod
    def of(
        cls,
        model: Any,
        every: Sequence[Layer],
        pruned: Sequence[Layer],
        rounded: Sequence[Layer] = (),
        only: int | None = None,
    ) -> "Shape":
        """With `only`, as if the model had just that one of its blocks."""
        config, blocks = model.config.get_text_config(), decoder_blocks(model)
        outside = sum(p.numel() for p in model.parameters()) - _weights_in(blocks)
        if only is not None:
            every, pruned, rounded = ([x for x in xs if x.block == only] for xs in (every, pruned, rounded))
            blocks = [blocks[only]]
        routed = getattr(config, "num_experts_per_tok", None) or 1

        def uses(layer: Layer) -> int:
            return routed if layer.is_stacked else 1

        def size(layer: Layer) -> int:
            return math.prod(layer.weight.shape[-2:]) * uses(layer)

        count, names = sum(layer.weight.numel() for layer in pruned), {layer.name for layer in pruned}
        return cls(
            pruned=count,
            rounded=sum(x.weight.numel() for x in rounded if x.name not in names),
            dense_in_blocks=_weights_in(blocks) - count,
            in_experts=sum(x.weight.numel() for x in every if x.is_stacked),
            pruned_beside_experts=sum(x.weight.numel() for x in pruned if not x.is_stacked),
            outside_blocks=outside,
            active=sum(map(size, every)),
            routed=routed,
            blocks=len(blocks),
            hidden=getattr(config, "hidden_size", None) or every[0].inputs,
            vocabulary=config.vocab_size,
            block_values=sum(size(layer) // layer.inputs for layer in every) // len(blocks),
            widest=max(layer.inputs * uses(layer) for layer in every),
            cached=cached_values(model.config),
            repeated=repeated_values(model.config) / len(decoder_blocks(model)),
            spans=attention_spans(model.config),
            unfused_heads=common_heads(config) * (config._attn_implementation == "eager"),
        )

    def forward_seconds(self, seq_len: int, packed: bool = False) -> float:
        """Of one token in all blocks. Among `packed` examples, attention skips no half of the window."""
        flops = 2 * self.active + 2 * (1 + packed) * seq_len * self.hidden * self.blocks
        return flops / H100_FLOPS + OUTPUT_BYTES * self.block_values * self.blocks / H100_BYTES

    @property
    def optimizer_seconds(self) -> float:
        return self.pruned * STEP_BYTES / H100_BYTES

    def step_seconds(self, tokens: int, seq_len: int, recompute: int, recipe: Recipe) -> float:
        """A frozen head needs no gradient of its own."""
        distill, trained_head = recipe.loss == "distill", bool(recipe.embedding_learning_rate)
        blocks = self.forward_seconds(seq_len, packed=recipe.name == "task")
        head = self.vocabulary * (2 * self.hidden / H100_FLOPS + OUTPUT_BYTES / H100_BYTES)
        token = blocks * (3 + distill + recompute / self.blocks) + head * (2 + distill + trained_head)
        return tokens * token + self.optimizer_seconds

    def sampling_seconds(
        self, recipe: Recipe, steps: int, step_tokens: int, seq_len: int, replicas: int
    ) -> float:
        """For the last phase's own replies, if they are half as long as they may be."""
        length = int(recipe.own_replies * steps)
        tokens = length * step_tokens * OWN_WINDOWS
        refreshes = min(length, max(FEWEST_REFRESHES, math.ceil(tokens / TOKENS_AT_ONCE)))
        weights = self.pruned + self.dense_in_blocks + self.hidden * self.vocabulary
        token = 2 * weights / H100_BYTES + self.blocks * BLOCK_SECONDS
        reading = tokens * 2 * self.cached / CACHE_BYTES  # once for each token that is written
        writing = min(LONGEST_REPLY, seq_len) / 2 * (refreshes * token * replicas + reading)
        return writing + tokens * self.forward_seconds(seq_len)

    def memory(
        self,
        recipe: Recipe,
        tokens: int,
        recompute: int,
        workers: int,
        split: int,
        compiled: bool,
        itemsize: int,
    ) -> float:
        """On each GPU that learns the whole model, without the optimizer's state."""
        values = (3 * self.pruned + self.rounded + self.dense_in_blocks) / split + self.outside_blocks
        if self.in_experts:  # only they are divided
            beside = self.pruned + self.dense_in_blocks - self.in_experts + 2 * self.pruned_beside_experts
            values += (beside + self.rounded) * (1 - 1 / split)
        values += 2 * min(BUCKET, self.pruned) * (workers > split)  # of the gradients' exchange
        if recipe.hidden_weight:  # each block's output of the teacher, and then that loss's gradient
            values += tokens * self.blocks * self.hidden
        memory = values * itemsize + self.activation_bytes(tokens, recompute, split, compiled, itemsize)
        memory += self.logit_bytes(tokens, lean=compiled)
        return memory + bool(recipe.embedding_learning_rate) * self._embedding_bytes(workers, itemsize)

    def _embedding_bytes(self, workers: int, itemsize: int) -> float:
        """To train them: the teacher's copy, a gradient and two passing ones, and a share of Adam's state."""
        copies = 2 * self.outside_blocks + 2 * self.hidden * self.vocabulary
        return copies * itemsize + self.outside_blocks * trained_bytes_per_weight(itemsize) / workers

    def activation_bytes(
        self, tokens: int, recompute: int, split: int, compiled: bool, itemsize: int
    ) -> float:
        kept = self.kept_values(split, compiled)
        stored = (self.blocks - recompute) * kept + (recompute + 4) * self.hidden
        working = kept * (1.5 if recompute == self.blocks else 0.5)
        return tokens * (stored + working) * itemsize

    def kept_values(self, split: int, compiled: bool) -> float:
        """A block's projections' outputs and inputs, for a token. Tensor parallelism leaves four whole."""
        kept = 4 * self.hidden + (self.block_values - self.hidden + self.widest) / split
        if self.in_experts and split > 1:  # attention stays whole, and each token travels to its experts
            kept += (4 + 3 * self.routed / split) * self.hidden
        if not compiled:
            kept += 5 * self.hidden + self.widest / split  # float32 norms, and the activation's own output
        return kept

    def attention_bytes(
        self, tokens: int, seq_len: int, packed: bool, recompute: int, split: int, itemsize: int
    ) -> float:
        """What attention keeps beyond `activation_bytes`, where it is not plainly causal or not fused.

        Among `packed` examples, or with a sliding window, each block keeps its own copy of the mask. With no
        fused kernel it keeps each head's scores instead. Either way it repeats its keys and values.
        """
        always, split = packed or self.unfused_heads > 0, 1 if self.in_experts else split
        if not (share := fmean(span > 0 and (always or span <= seq_len) for span in self.spans)):
            return 0
        square = SCORE_BYTES * self.unfused_heads / split or itemsize
        at_work = 2 if self.unfused_heads else 1  # scores have gradients too
        blocks = share * (self.blocks - recompute) + at_work
        return tokens * (blocks * (seq_len * square + self.repeated * itemsize / split) + seq_len)

    def logit_bytes(self, tokens: int, lean: bool) -> int:
        """A compiled loss is `lean`, and so is the next-token loss where it needs no gradient."""
        logits = min(chunk_tokens(self.vocabulary, on_gpu=True), tokens) * self.vocabulary
        return logits * (8 if lean else 24)


def _weights_in(blocks: Sequence[Any]) -> int:
    return sum(weight.numel() for block in blocks for weight in block.parameters())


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
