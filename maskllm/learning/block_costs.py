"""What the blockwise recipe takes in memory and time, from the model's shapes alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from maskllm.config.learn import LearnOptions
from maskllm.learning.costs import Shape
from maskllm.model.layers import Layer, prunable_layers
from maskllm.model.placement import COPIED_A_SECOND

STATES_IN_FLIGHT = 6  # micro-batches of hidden states, on their way to and from the GPU
CALIBRATION_TOKENS = 8192  # in one pass of SparseGPT
LAUNCH_SECONDS = 1.1e-3  # of a step's Python, for which a small block waits
VISIT_SECONDS = 5.7e-9  # a weight, to bring its block to the GPU and its mask back. Measured at 8B and 70B
LEAST_VISIT_SECONDS = 0.4  # however small the block is. Fitted to SmolLM2-135M


@dataclass(frozen=True)
class BlockCosts:
    whole: Shape
    block: Shape  # the one with the most weights
    hessians: int  # values, for all the inputs of that block
    largest: int  # values of its largest weight
    matrix: int  # the same, with each expert by itself
    inputs: int  # the most that a matrix has

    @classmethod
    def of(cls, model: Any, pruned: Sequence[Layer], rounded: Sequence[Layer] = ()) -> "BlockCosts":
        every, indexes = prunable_layers(model), {layer.block for layer in pruned}
        index = max(indexes, key=lambda n: sum(x.weight.numel() for x in pruned if x.block == n))
        own = [layer for layer in pruned if layer.block == index]
        # Siblings such as q, k and v read one input.
        read = {(x.name.rsplit(".", 2)[0], x.inputs): x.weight.shape[:-2].numel() for x in own}
        return cls(
            whole=Shape.of(model, every, pruned, rounded),
            block=Shape.of(model, every, pruned, rounded, index),
            hessians=sum(experts * inputs**2 for (_, inputs), experts in read.items()),
            largest=max(layer.weight.numel() for layer in own),
            matrix=max(layer.weight.shape[-2:].numel() for layer in own),
            inputs=max(layer.inputs for layer in own),
        )

    def learning_bytes(self, tokens: int, state: float, compiled: bool, itemsize: int, task: bool) -> float:
        """For micro-batches of `tokens`, and so many bytes of `state` for each pruned weight.

        At the end, a `task` is also judged by its divergence from the dense model.
        """
        block = self.block
        values = 3 * block.pruned + block.rounded + block.dense_in_blocks
        learning = values * itemsize + block.pruned * state
        # Its gradients take the place of what it has kept, so they add only a few hidden states.
        learning += tokens * (block.kept_values(1, compiled) + 4 * block.hidden) * itemsize
        learning += 5 * self.largest * bool(block.in_experts)  # fitted to Qwen3-30B-A3B's shapes
        ending = block.outside_blocks * itemsize + block.logit_bytes(tokens, lean=not task)
        return max(learning, ending) + STATES_IN_FLIGHT * tokens * block.hidden * itemsize

    def sparsegpt_bytes(self, options: LearnOptions, seq_len: int, itemsize: int) -> float:
        """A run begins with it, for the prior or as a baseline, and it can take more than learning does."""
        block = self.block
        held = (block.pruned + block.dense_in_blocks) * itemsize + 4 * self.hessians
        held += options.calibration_samples * seq_len * block.hidden * itemsize
        held += 2 * block.pruned * (itemsize + 1)  # its weights and masks, and those of the block before
        solving = 4 * max(3 * self.inputs**2, self.inputs**2 + 3 * self.matrix, self.largest)
        reading = block.activation_bytes(max(CALIBRATION_TOKENS, seq_len), 0, 1, False, itemsize) / 2
        return held + max(solving, reading)

    def states_bytes(self, options: LearnOptions, seq_len: int, itemsize: int) -> int:
        """The hidden states of all workers' text, after the dense blocks and after the sparse ones."""
        windows = 2 * _pool(options) + 3 * options.eval_windows
        return windows * seq_len * self.block.hidden * itemsize

    def seconds(self, options: LearnOptions, seq_len: int, on_host: bool) -> float:
        """Summed over H100s. Each window of the pool also passes each block once dense, and once sparse.

        Hidden states `on_host` are copied meanwhile, two for each visit, and a small block waits for them.
        """
        whole, windows = self.whole, options.batch_size
        forward = seq_len * whole.forward_seconds(seq_len)
        copying = on_host * whole.blocks * 2 * seq_len * 2 * whole.hidden / COPIED_A_SECOND
        launching = options.workers * whole.blocks * LAUNCH_SECONDS
        step = max(3 * windows * forward + whole.optimizer_seconds, windows * copying, launching)
        passing = (2 * _pool(options) + 4 * options.eval_windows) * max(forward, copying)
        visits = max(whole.pruned * VISIT_SECONDS, whole.blocks * LEAST_VISIT_SECONDS)
        return options.steps * step + passing + options.workers * visits


def _pool(options: LearnOptions) -> int:
    return min(options.steps * options.batch_size, options.block_windows)
