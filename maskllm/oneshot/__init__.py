"""One-shot pruning: magnitude, Wanda and SparseGPT."""

from maskllm.oneshot.pruning import Pruned, check, needs_data, prune, solve, solve_layers

__all__ = ["Pruned", "check", "needs_data", "prune", "solve", "solve_layers"]
