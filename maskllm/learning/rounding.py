"""Learning for a packed format: the forward pass rounds as the export will, and gradients ignore it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from maskllm.learning.parallel.flat_weights import FlatWeights, ModelWeight
from maskllm.model.layers import Layer
from maskllm.model.rounded_inputs import round_inputs
from maskllm.model.weight_format import WeightFormat
from maskllm.packed.choice import LayerFormats

ROUND_FROM = 0.3  # of the run. Before that the mask is too soft for its rounding to mean much.


class ForwardRounding:
    """Rounds the layers that an export rounds. With a format that keeps every bit, it does nothing."""

    def __init__(self, choice: LayerFormats, flat: FlatWeights, compiled: bool) -> None:
        self.format, self.flat, self._formats, self._dense = choice.format, flat, choice.formats, choice.dense
        sparse = {layer.name for layer in choice.sparse if choice.format.rounds}
        self.weights = [weight for weight in flat.weights if weight.layer.name in sparse]
        self._quick = {x: torch.compile(x.round, dynamic=True) for x in self._formats.values() if compiled}
        self._inputs: dict[nn.Module, WeightFormat] = {}  # of the modules that round them
        self._copies: list[tuple[nn.Parameter, Tensor]] = []  # rounded, of weights that are not learned
        self._on = ExitStack()
        self._runs: list[tuple[int, int, int, WeightFormat]] = []  # first group, end, and a row's width
        self._cut: list[tuple[ModelWeight, Tensor]] = []  # shards whose scales depend on others' columns
        peers = flat.ranks.tensor.exchange([w.shard.width * flat.pattern.group for w in flat.weights])
        for index, (weight, view) in enumerate(zip(flat.weights, flat.views(flat.masked), strict=True)):
            if not (own := self._formats.get(weight.layer.name)) or not own.rounds:
                continue
            start, shard = flat.layout.starts[index], weight.shard
            width = shard.width * flat.pattern.group
            if own.group and not any(widths[index] % own.group for widths in peers):
                width = own.group
            elif shard.width < shard.full_width:
                self._cut.append((weight, view))
                continue
            # Neighbours with rows of one width are rounded together, which saves launches.
            follows = self._runs and self._runs[-1][1:] == (start, width, own)
            self._runs.append((self._runs.pop()[0] if follows else start, start + shard.groups, width, own))

    def round_weights(self, as_exported: bool = True) -> None:
        """Round the model's W * mask in place. Compiled code may break a tie otherwise than the export."""
        flat = self.flat
        for start, end, width, format in self._runs:
            rounded = format.round if as_exported else self._quick.get(format, format.round)
            for rows in (
                flat.masked[start:end].view(-1, width).split(max(flat.chunk * flat.pattern.group // width, 1))
            ):
                rows.copy_(rounded(rows))
        for weight, view in self._cut:
            whole = view.new_zeros(weight.shape)
            first = weight.shard.first_column * flat.pattern.group
            columns = slice(first, first + view.shape[1])
            whole[:, columns] = view
            view.copy_(self._formats[weight.layer.name].round(flat.ranks.tensor.sum(whole))[:, columns])

    def round_inputs_in(self, decoder: nn.Module, undo: ExitStack) -> None:
        """Round the activations, if the format does, and the weights of dense layers.

        Layers are known by their parameters here: tensor parallelism has replaced their modules.
        """
        learned = {id(weight.parameter): weight.layer for weight in self.flat.weights}
        layers: dict[int, Layer] = {id(layer.weight): layer for layer in self._dense} | learned
        for module in decoder.modules():
            for weight in module.parameters(recurse=False):
                if not (layer := layers.get(id(weight))) or not (format := self._formats.get(layer.name)):
                    continue
                if format.rounds_activations:
                    self._inputs[module] = format
                if id(weight) not in learned:
                    rounded = layer.inputs_last(format.round(layer.inputs_last(weight.data)))
                    self._copies.append((weight, rounded.contiguous()))
        undo.callback(self._on.close)
        self._turn_on()

    @contextmanager
    def exact_inputs(self) -> Iterator[None]:
        """For the teacher, which runs on the same modules and dense weights."""
        self._on.close()
        try:
            yield
        finally:
            self._turn_on()

    def _turn_on(self) -> None:
        for module, format in self._inputs.items():
            self._on.enter_context(round_inputs(module, format.round_inputs))
        for weight, rounded in self._copies:
            self._on.callback(setattr, weight, "data", weight.data)
            weight.data = rounded
