"""The module that stands in for a linear layer in a packed transformers model."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from maskllm.kernels.sparse_linear import arrange, sparse_linear, stored
from maskllm.kernels.sparse_linear.packing import Layout, PackedWeight, stored_tensors, unpack
from maskllm.model.weight_format import PACKED, WeightFormat


def packable(module: nn.Module) -> bool:
    """Say whether the module does nothing but multiply by its weight and add its bias."""
    plain = type(module).forward in (nn.Linear.forward, Conv1D.forward)
    return plain or type(module).__name__ == "FalconLinear"


class SparseLinear(nn.Module):
    """A 2:4 linear layer. It holds one copy of its weight, and its state dict is always the stored form."""

    values: Tensor
    meta: Tensor | None
    scale: Tensor | None
    bias: nn.Parameter | None

    def __init__(self, dense: nn.Module, format: WeightFormat = PACKED, sparse: bool = True) -> None:
        """Take the shape and the bias of an `nn.Linear` or `Conv1D`; `load` then gives the weight.

        The FP8 output head is not `sparse`: it keeps every weight.
        """
        super().__init__()
        weight = dense.get_parameter("weight")
        self.transposed, self.format = isinstance(dense, Conv1D), format
        self.out_features, self.in_features = weight.T.shape if self.transposed else weight.shape
        self.layout: Layout = "stored"
        parts = stored_tensors(format, self.out_features, self.in_features, weight.dtype, sparse)
        empty = {part: torch.empty(size, dtype=dtype, device="meta") for part, (size, dtype) in parts.items()}
        for part in "values", "meta", "scale":
            self.register_buffer(part, empty.get(part))
        self.register_parameter("bias", getattr(dense, "bias", None))
        self.train(dense.training)

    @property
    def packed(self) -> PackedWeight:
        sizes = self.out_features, self.in_features
        return PackedWeight(self.values, self.meta, self.scale, self.format, *sizes, self.layout)

    def load(self, weight: PackedWeight) -> None:
        # On the CPU, arranging waits for the first call: most models are on their way to a GPU or a file.
        self._hold(weight)
        if weight.values.is_cuda:
            self._arrange()

    @property
    def weight(self) -> Tensor:
        """A dense copy, for the model code that reads a layer's weight instead of calling the layer."""
        dense = unpack(stored(self.packed))
        return dense.T if self.transposed else dense

    def to_dense(self) -> nn.Module:
        rows, columns = self.out_features, self.in_features
        with torch.device("meta"):
            dense = Conv1D(rows, columns) if self.transposed else nn.Linear(columns, rows)
        dense.register_parameter("weight", nn.Parameter(self.weight.contiguous()))
        dense.register_parameter("bias", self.bias)
        return dense.train(self.training)

    def forward(self, x: Tensor) -> Tensor:
        if self.layout == "stored" and not torch.compiler.is_compiling():
            self._arrange()
        return sparse_linear(x, self.packed, self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, format={self.format.name}"

    def _hold(self, weight: PackedWeight) -> None:
        self.values, self.meta, self.scale = weight.values, weight.meta, weight.scale
        self.layout = weight.layout

    def _arrange(self) -> None:
        with torch.inference_mode(False):  # the result outlives the caller's inference mode
            self._hold(arrange(self.packed))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Serve `.to()` and its kin: another device or dtype may need another layout."""
        before = self.values.new_empty(0, dtype=self.packed.dtype)
        after = fn(before)
        moves = (after.device, after.dtype) != (before.device, before.dtype)
        if moves:
            self._hold(stored(self.packed))
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if moves:
            self.load(self.packed)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        parts = stored(self.packed)._asdict()
        destination.update({prefix + name: part for name, part in parts.items() if isinstance(part, Tensor)})
        # Without maskllm, transformers would fill a missing weight with random numbers. It refuses one of the
        # wrong shape. A layer that is still to be loaded asks for none.
        if not self.values.is_meta:
            destination[prefix + "weight"] = self.values.new_zeros(1, dtype=torch.uint8)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        self._hold(stored(self.packed))
        state_dict.pop(prefix + "weight", None)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self.load(self.packed)
