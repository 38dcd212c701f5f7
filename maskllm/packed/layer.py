"""The module that stands in for a linear layer in a packed transformers model."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from maskllm.kernels import arrange, sparse_linear, stored
from maskllm.kernels.linear import compute_dtype
from maskllm.kernels.packing import COLUMNS_PER_BYTE, unpack


def packable(module: nn.Module) -> bool:
    """Say whether the module does nothing but multiply by its weight and add its bias."""
    plain = type(module).forward in (nn.Linear.forward, Conv1D.forward)
    return plain or type(module).__name__ == "FalconLinear"


class SparseLinear(nn.Module):
    """A 2:4 linear layer. It holds one copy of its weight, and its state dict is always the stored form."""

    values: Tensor
    meta: Tensor
    scale: Tensor | None

    def __init__(self, dense: nn.Module, fp8: bool = False) -> None:
        """Take the shape and the bias of an `nn.Linear` or `Conv1D`; `load` then gives the weight."""
        super().__init__()
        weight = dense.get_parameter("weight")
        self.transposed = isinstance(dense, Conv1D)
        rows, columns = weight.T.shape if self.transposed else weight.shape
        self.out_features, self.in_features = rows, columns
        empty = partial(torch.empty, rows, device="meta")
        self.register_buffer("values", empty(columns // 2, dtype=torch.uint8 if fp8 else weight.dtype))
        self.register_buffer("meta", empty(columns // COLUMNS_PER_BYTE, dtype=torch.uint8))
        self.register_buffer("scale", empty(dtype=weight.dtype) if fp8 else None)
        self.register_parameter("bias", dense._parameters.get("bias"))
        self.arranged = False
        self.train(dense.training)

    def load(self, values: Tensor, meta: Tensor, scale: Tensor | None) -> None:
        self.values, self.meta, self.scale, self.arranged = values, meta, scale, False
        # On the CPU this waits for the first call: most models are only passing through, to a GPU or a file.
        if values.is_cuda:
            self._arrange()

    def stored(self) -> tuple[Tensor, Tensor]:
        return stored(self.values, self.meta, self.out_features, self.in_features, self.scale)

    @property
    def weight(self) -> Tensor:
        """A dense copy, for the model code that reads a layer's weight instead of calling the layer."""
        dense = unpack(*self.stored(), self.scale)
        return dense.T if self.transposed else dense

    def to_dense(self) -> nn.Module:
        rows, columns = self.out_features, self.in_features
        with torch.device("meta"):
            dense = Conv1D(rows, columns) if self.transposed else nn.Linear(columns, rows)
        dense.register_parameter("weight", nn.Parameter(self.weight.contiguous()))
        dense.register_parameter("bias", self._parameters["bias"])
        return dense.train(self.training)

    def forward(self, x: Tensor) -> Tensor:
        if not self.arranged and not torch.compiler.is_compiling():
            self._arrange()
        return sparse_linear(
            x, self.values, self.meta, self._parameters["bias"], self.out_features, self.scale
        )

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"

    def _arrange(self) -> None:
        with torch.inference_mode(False):  # the result outlives the caller's inference mode
            self.values, self.meta = arrange(*self.stored(), self.scale)
        self.arranged = True

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Serve `.to()` and its kin: another device or dtype may need another layout."""
        before = self.values.new_empty(0, dtype=compute_dtype(self.values, self.scale))
        after = fn(before)
        moves = (after.device, after.dtype) != (before.device, before.dtype)
        if moves:
            self.values, self.meta = self.stored()
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if moves:
            self.load(self.values, self.meta, self.scale)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "values"], destination[prefix + "meta"] = self.stored()

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.values, self.meta = self.stored()
        super()._load_from_state_dict(*args, **kwargs)
        self.load(self.values, self.meta, self.scale)
