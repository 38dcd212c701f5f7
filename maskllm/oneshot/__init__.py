"""One-shot pruning: magnitude, Wanda and SparseGPT."""

from maskllm.oneshot.inputs import input_sizes
from maskllm.oneshot.pruning import Pruned, check, needs_data, prune, solve, solve_layers

__all__ = ["Pruned", "check", "input_sizes", "needs_data", "prune", "solve", "solve_layers"]
