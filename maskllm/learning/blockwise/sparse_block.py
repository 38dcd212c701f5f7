"""One block on the device, which can hold its dense weights or any sparse version of them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from maskllm.config.learn import LearnOptions
from maskllm.learning.parallel.flat_weights import FlatWeights, ModelWeight
from maskllm.learning.parallel.ranks import Ranks
from maskllm.learning.plan import Plan, learned_pattern
from maskllm.learning.prior import Prior
from maskllm.learning.rounding import ForwardRounding
from maskllm.model import host
from maskllm.model.layers import Layer
from maskllm.packed.choice import LayerFormats


class Version(NamedTuple):
    """A worker's groups of a sparse block."""

    choices: Tensor  # rows of the pattern table, on the CPU
    values: Tensor  # [groups, M]; those that are pruned too, since they may return


class SparseBlock:
    """The block must be a scratch copy on the device. It holds its dense weights until `hold` is called."""

    def __init__(
        self,
        block: nn.Module,
        layers: list[Layer],
        formats: LayerFormats,
        options: LearnOptions,
        plan: Plan,
        ranks: Ranks,
        undo: ExitStack,
    ) -> None:
        self.module, self.layers, self.index = block, layers, layers[0].block
        self.trained = options.update_weights
        pattern, device = learned_pattern(options), layers[0].weight.device
        weights = [ModelWeight.whole(layer, pattern) for layer in layers]
        self.flat = FlatWeights(weights, pattern, ranks, device, plan.dtype)
        for weight in weights:
            undo.callback(setattr, weight.parameter, "grad", None)
            undo.callback(weight.parameter.requires_grad_, False)
            weight.parameter.requires_grad_()
        compiled = plan.compiled and device.type == "cuda"
        self.rounding = ForwardRounding(formats, self.flat, compiled)
        self.rounding.round_inputs_in(block, undo)
        self.forward: Any = torch.compile(block.forward, dynamic=False) if plan.compiled else block

    def version_of(self, prior: Prior) -> Version:
        flat = self.flat
        choices, values = flat.choices_of(prior.mask), flat.owned(flat.frozen)
        if self.trained:
            values = values.clone()
            if prior.weights:
                flat.replace_kept(values, choices, prior.weights)
        return Version(choices, values)

    def hold(self, version: Version) -> None:
        """Rounded as its export will be."""
        self.flat.write(version.values, version.choices)
        self.rounding.round_weights()

    @contextmanager
    def dense(self) -> Iterator[None]:
        self.flat.masked.copy_(self.flat.frozen)
        with self.rounding.exact_inputs():
            yield

    def add_to(self, result: Prior, version: Version, stored: torch.dtype, total_bytes: int) -> None:
        """Every worker calls this while the block holds `version`, and the first one's `result` gains it."""
        table, weights = self.flat.pattern.table().to(self.flat.frozen.device), result.weights
        assert isinstance(weights, dict)
        rounded = {weight.layer.name for weight in self.rounding.weights}
        for weight, choices in self.flat.gather(version.choices):
            name, keep = weight.layer.name, table[choices.to(table.device).int()]
            if self.trained or name in rounded:
                weights[name] = host.kept(weight.parameter.data.to(stored).contiguous(), total_bytes)
            result.mask.add(weight.layer, weight.shaped(keep, weight.shape), weights.get(name))
        result.mask.weights_changed = bool(weights)
