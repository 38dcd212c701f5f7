"""The modules that stand in for a block's experts in a packed transformers model."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from maskllm.kernels.sparse_linear.experts import sparse_experts
from maskllm.kernels.sparse_linear.packing import PackedWeight, unpack
from maskllm.kernels.sparse_linear.stacks import PackedExperts, arrange_experts, stored_experts
from maskllm.model.rounded_inputs import round_inputs
from maskllm.model.weight_format import WeightFormat
from maskllm.packed.layer import DenseLinear, PackedLayer, SparseLinear, dense_values, packable
from maskllm.packed.spec import EXPERT_WEIGHTS


def packed_module(plain: nn.Module, format: WeightFormat) -> PackedLayer | None:
    """What takes the place of `plain`, still without its weights. None if nothing can."""
    if packable(plain):
        return (SparseLinear if format.sparse else DenseLinear)(plain, format)
    if dict(plain.named_parameters()).keys() == EXPERT_WEIGHTS.keys():
        return (SparseExperts if format.sparse else DenseExperts)(plain, format)
    return None


class StackedExperts(PackedLayer):
    """Each of its two matrices holds the rows of one expert after another."""

    placeholders = dict.fromkeys(EXPERT_WEIGHTS, (1, 2))  # one expert, with a gate and an up

    def __init__(self, plain: Any, format: WeightFormat) -> None:
        weights = {prefix: plain.get_parameter(name) for name, prefix in EXPERT_WEIGHTS.items()}
        sizes = {prefix: weight.flatten(0, 1).shape for prefix, weight in weights.items()}
        super().__init__(format, sizes, plain.down_proj.dtype)
        self.num_experts = len(plain.down_proj)
        # The family's own module, with no weights. It is no child, so that none are looked for.
        self._plain: nn.Module
        vars(self)["_plain"] = _with_weights(plain, [torch.empty(0)] * len(weights))
        self.train(plain.training)

    def to_dense(self) -> nn.Module:
        stacks = [unpack(matrix).unflatten(0, (self.num_experts, -1)) for matrix in self._stored()]
        return _with_weights(self._plain, stacks).train(self.training)


class SparseExperts(StackedExperts):
    def forward(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        self._ready()
        return sparse_experts(x, self._stack(), top_k_index, top_k_weights)

    def _stack(self) -> PackedExperts:
        gate_up, down = self.matrices
        return PackedExperts(gate_up, down, self.num_experts)

    def _arranged(self) -> Sequence[PackedWeight]:
        return arrange_experts(self._stack())[:2]

    def _stored(self) -> Sequence[PackedWeight]:
        return stored_experts(self._stack())[:2]


class DenseExperts(StackedExperts):
    """Rounded experts that keep every weight. They run unpacked, as the family's own would."""

    def __init__(self, plain: Any, format: WeightFormat) -> None:
        super().__init__(plain, format)
        self._runner: nn.Module
        vars(self)["_runner"] = copy.copy(self._plain)
        round_inputs(self._runner, format.round_inputs)

    def forward(self, *inputs: Tensor) -> Any:
        stacks = (dense_values(matrix).unflatten(0, (self.num_experts, -1)) for matrix in self._ready())
        weights = dict(zip(EXPERT_WEIGHTS, stacks, strict=True))
        return torch.func.functional_call(self._runner, weights, inputs)


def _with_weights(plain: nn.Module, weights: Sequence[Tensor]) -> nn.Module:
    twin = copy.copy(plain)
    twin._parameters = {}
    for name, weight in zip(EXPERT_WEIGHTS, weights, strict=True):
        twin.register_parameter(name, nn.Parameter(weight))
    return twin
