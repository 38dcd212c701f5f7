"""Learning for a packed format: the forward pass rounds as the export will, and gradients ignore it."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from maskllm.learning.parallel.flat_weights import FlatWeights, ModelWeight
from maskllm.model.weight_format import WeightFormat, round_activations

ROUND_FROM = 0.3  # of the run. Before that the mask is too soft for its rounding to mean much.


class ForwardRounding:
    """Rounds the layers that an export packs. With a format that keeps every bit, it does nothing."""

    def __init__(
        self, format: WeightFormat, flat: FlatWeights, packed: Collection[str], compiled: bool
    ) -> None:
        self.format, self.flat = format, flat
        self._quick_round = torch.compile(format.round, dynamic=True) if compiled else format.round
        self._classes: dict[nn.Module, Any] = {}  # of the layers whose inputs are rounded
        self.weights = [w for w in flat.weights if format.rounds and w.layer.name in packed]
        self._runs: list[tuple[int, int, int]] = []  # of the buffer: first group, end, and the width of a row
        self._cut: list[
            tuple[ModelWeight, Tensor]
        ] = []  # shards whose scales depend on other workers' columns
        names = {weight.layer.name for weight in self.weights}
        peers = flat.ranks.tensor.exchange([w.shard.width * flat.pattern.group for w in flat.weights])
        for index, (weight, view) in enumerate(zip(flat.weights, flat.views(flat.masked), strict=True)):
            if weight.layer.name not in names:
                continue
            start, shard = flat.layout.starts[index], weight.shard
            width = shard.width * flat.pattern.group
            if format.group and not any(widths[index] % format.group for widths in peers):
                width = format.group
            elif shard.width < shard.full_width:
                self._cut.append((weight, view))
                continue
            # Neighbours with rows of one width are rounded together, which saves launches.
            first = self._runs.pop()[0] if self._runs and self._runs[-1][1:] == (start, width) else start
            self._runs.append((first, start + shard.groups, width))

    def round_weights(self, as_exported: bool = True) -> None:
        """Round the model's W * mask in place. Compiled code may break a tie otherwise than the export."""
        flat, rounded = self.flat, self.format.round if as_exported else self._quick_round
        for start, end, width in self._runs:
            for rows in (
                flat.masked[start:end].view(-1, width).split(max(flat.chunk * flat.pattern.group // width, 1))
            ):
                rows.copy_(rounded(rows))
        for weight, view in self._cut:
            whole = view.new_zeros(weight.shape)
            first = weight.shard.first_column * flat.pattern.group
            columns = slice(first, first + view.shape[1])
            whole[:, columns] = view
            view.copy_(self.format.round(flat.ranks.tensor.sum(whole))[:, columns])

    def round_inputs_in(self, decoder: nn.Module, undo: ExitStack) -> None:
        """If the format rounds activations too. Tensor parallelism has replaced the layers' modules."""
        rounded = {id(weight.parameter) for weight in self.weights if self.format.rounds_activations}
        self._classes = {m: type(m) for m in decoder.modules() if id(getattr(m, "weight", None)) in rounded}
        undo.callback(self._set_classes, rounding=False)
        self._set_classes(rounding=True)

    @contextmanager
    def exact_inputs(self) -> Iterator[None]:
        """For the teacher, which runs on the same modules."""
        self._set_classes(rounding=False)
        try:
            yield
        finally:
            self._set_classes(rounding=True)

    def _set_classes(self, rounding: bool) -> None:
        for module, plain in self._classes.items():
            module.__class__ = _with_rounded_input(plain) if rounding else plain


@cache
def _with_rounded_input(layer: Any) -> type[nn.Module]:
    """A subclass, since torch.compile overlooks a new hook, and compiles a wrapper anew for each block."""

    def forward(self: nn.Module, inputs: Tensor) -> Any:
        return layer.forward(self, round_activations(inputs))

    return type(layer.__name__, (layer,), {"forward": forward})
