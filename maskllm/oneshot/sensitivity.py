"""What pruning each layer alone costs, measured on held-out text."""

import csv
import math
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import PreTrainedModel

from maskllm import oneshot
from maskllm.config.prune import PruneOptions, SensitivityOptions
from maskllm.data import Splits
from maskllm.errors import UserError
from maskllm.evaluation.in_memory import perplexity
from maskllm.evaluation.score import Score
from maskllm.io.progress import progress_bar
from maskllm.io.storage import Location
from maskllm.masks import Mask
from maskllm.model import layer_names
from maskllm.model.layers import Layer
from maskllm.model.patterns import parse_pattern
from maskllm.model.placement import fits, placed
from maskllm.model.precision import fast_dtype

TABLE_FILE, PLOT_FILE, LIST_FILE = "sensitivity.csv", "sensitivity.png", "keep-dense.txt"


@dataclass(frozen=True)
class Cost:
    layer: str
    block: int
    kind: str  # the name within its block
    weights: int
    perplexity: float  # with this layer pruned and all others dense
    increase: float  # over the dense perplexity, as a share


@dataclass(frozen=True)
class Sensitivity:
    title: str
    dense: float
    tokens: int
    costs: list[Cost]  # the costliest first
    worst: int  # how many of them are proposed to stay dense
    notes: list[str]

    def save(self, folder: Location) -> None:
        with (folder / TABLE_FILE).writing_file() as path, path.open("w", encoding="utf-8", newline="") as f:
            rows = [(c.layer, c.block, c.weights, c.perplexity, c.increase) for c in self.costs]
            csv.writer(f).writerows([("layer", "block", "weights", "perplexity", "increase"), *rows])
        lines = [f"# maskllm layer list, version {layer_names.VERSION}"]
        lines.append(f"# {self.title}. Remove a leading # to keep one more dense.")
        for rank, cost in enumerate(self.costs):
            lines.append(f"{'# ' * (rank >= self.worst)}{cost.layer}  # {cost.increase:+.2%}")
        (folder / LIST_FILE).write_bytes("\n".join([*lines, ""]).encode())
        with (folder / PLOT_FILE).writing_file() as path:
            self._plot(path)

    def _plot(self, path: Path) -> None:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        figure = Figure(figsize=(9, 4.5), layout="constrained")
        axes = figure.subplots()
        for kind in sorted({cost.kind for cost in self.costs}):
            points = sorted((c.block, 100 * c.increase) for c in self.costs if c.kind == kind)
            axes.plot(*zip(*points, strict=True), marker="o", markersize=4, linewidth=1, label=kind)
        if self.costs[0].increase > 0.1:  # one ruinous layer would flatten all others
            axes.set_yscale("symlog", linthresh=1)
            axes.yaxis.set_major_formatter("{x:g}")
        axes.set(
            title=self.title, xlabel="Block", ylabel=f"Rise over the dense perplexity of {self.dense:.2f}, %"
        )
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        figure.legend(loc="outside right upper")
        figure.savefig(path, format="png", dpi=130)


def measure(
    model: PreTrainedModel, splits: Splits, options: SensitivityOptions, device: torch.device
) -> Sensitivity:
    """Rank all layers that `options` would prune."""
    dense, costs, notes = layer_costs(model, oneshot.check(model, options).pruned, splits, options, device)
    worst = min(len(costs), options.worst or math.ceil(len(costs) / 20))
    pattern = parse_pattern(options.pattern) or "unstructured sparsity"
    title = f"Each layer alone pruned to {pattern} by {options.method}"
    return Sensitivity(title, dense.perplexity, dense.tokens, costs, worst, notes)


@torch.no_grad()
def layer_costs(
    model: PreTrainedModel, layers: list[Layer], splits: Splits, options: PruneOptions, device: torch.device
) -> tuple[Score, list[Cost], list[str]]:
    """The dense score, the costs from the highest down, and notes. The model is left as it was found.

    One layer at a time is masked, each calibrated on the dense model.
    """
    if not fits(model, device):
        raise UserError("The model must fit on one GPU. Use a larger one, or --device cpu.")
    mask, notes = Mask(parse_pattern(options.pattern), options.method, str(model.name_or_path)), []
    for solution in oneshot.solve_layers(model, layers, splits.train, options, device, cumulative=False):
        mask.add(solution.layer, solution.keep)
        notes += solution.notes()

    costs = []
    with placed(model, device), fast_dtype(model):
        dense = perplexity(model, splits.validation, options.score_windows)
        for layer in progress_bar(layers, desc="sensitivity", unit="layer"):
            original = layer.weight.data
            layer.weight.data = original.masked_fill(~mask[layer.name].to(device), 0)
            score = perplexity(model, splits.validation, options.score_windows).perplexity
            layer.weight.data = original
            increase = score / dense.perplexity - 1
            kind = layer.name.partition(f".{layer.block}.")[2].removesuffix(".weight")
            costs.append(Cost(layer.name, layer.block, kind, original.numel(), score, increase))
    return dense, sorted(costs, key=lambda cost: -cost.increase), notes
