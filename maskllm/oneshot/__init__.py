"""One-shot pruning: magnitude, Wanda and SparseGPT."""

from maskllm.oneshot.pruning import Pruned, check, needs_data, prune, solve, solve_layers
from maskllm.oneshot.statistics import input_sizes

__all__ = ["Pruned", "check", "input_sizes", "needs_data", "prune", "solve", "solve_layers"]
