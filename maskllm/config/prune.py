"""Options for one-shot pruning and for the sensitivity analysis."""

from dataclasses import dataclass

from maskllm.config.common import SeedOptions
from maskllm.config.schema import option
from maskllm.errors import UserError

METHODS = ("magnitude", "wanda", "sparsegpt")


@dataclass(frozen=True, kw_only=True)
class PruneOptions(SeedOptions):
    method: str = option("sparsegpt", "The one-shot method.", choices=METHODS)
    pattern: str = option("2:4", "N:M keeps N of every M weights. One-shot methods also take `unstructured`.")
    sparsity: float | None = option(
        None,
        "The share of weights to remove. With N:M, the layers that suffer most stay dense to meet it. "
        "Default: all that the pattern removes, or 0.5 if unstructured.",
        above=0,
    )
    score_windows: int = option(
        8, "Held-out windows that are scored to measure what pruning one layer costs.", minimum=1
    )
    keep_dense: tuple[str, ...] = option(
        (), "Layers to leave dense: parts of names (down_proj, layers.0), patterns with *, or .txt lists."
    )
    prune_only: tuple[str, ...] = option((), "Prune these layers and no others; named as for --keep-dense.")
    update_weights: bool = option(False, "Also change the kept weights, to make up for the pruned ones.")
    calibration_samples: int = option(128, "Windows of text that Wanda and SparseGPT look at.", minimum=1)
    damping: float = option(
        0.01, "What SparseGPT adds to the Hessian's diagonal, as a share of its mean.", minimum=0, maximum=100
    )

    def check(self) -> None:
        super().check()
        if self.sparsity is not None and self.sparsity >= 1:
            raise UserError(f"--sparsity is a share below 1, not {self.sparsity:g}. For 60 %, write 0.6.")


@dataclass(frozen=True, kw_only=True)
class SensitivityOptions(PruneOptions):
    worst: int | None = option(
        None, "How many of the costliest layers go on the keep-dense list. Default: one in 20.", minimum=1
    )
