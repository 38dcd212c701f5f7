"""The modules that stand in for linear layers in a packed transformers model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from maskllm.kernels.sparse_linear.linear import arrange, sparse_linear, stored
from maskllm.kernels.sparse_linear.packing import Layout, PackedWeight, stored_tensors, unpack
from maskllm.model.weight_format import PACKED, WeightFormat, fp8_activations

PARTS = ("values", "meta", "scale")


def packable(module: nn.Module) -> bool:
    """Say whether the module does nothing but multiply by its weight and add its bias."""
    plain = type(module).forward in (nn.Linear.forward, Conv1D.forward)
    return plain or type(module).__name__ == "FalconLinear"


def unpacked(weight: PackedWeight) -> PackedWeight:
    """A stored weight in the layout that plain PyTorch multiplies."""
    return weight._replace(values=unpack(weight), layout="unpacked")


class PackedLayer(nn.Module):
    """It holds one copy of each of its matrices, and its state dict is always their stored form."""

    # Without maskllm, transformers would fill a missing weight with random numbers. It refuses one of the
    # wrong shape, so files hold one of these in each weight's place.
    placeholders: Mapping[str, tuple[int, ...]] = {"weight": (1,)}

    def __init__(self, format: WeightFormat, sizes: Mapping[str, Sequence[int]], dtype: torch.dtype) -> None:
        """`sizes` has each matrix's rows and columns, by its tensors' prefix. `load` gives the weights."""
        super().__init__()
        self.format, self._shapes = format, dict[str, tuple[int, int, Layout]]()
        for prefix, (rows, columns) in sizes.items():
            self._shapes[prefix] = rows, columns, "stored"
            parts = stored_tensors(format, rows, columns, dtype, format.sparse)
            empty = {
                part: torch.empty(size, dtype=kind, device="meta") for part, (size, kind) in parts.items()
            }
            for part in PARTS:
                self.register_buffer(prefix + part, empty.get(part))

    @property
    def matrices(self) -> list[PackedWeight]:
        return [
            PackedWeight._make([*(getattr(self, prefix + part) for part in PARTS), self.format, *shape])
            for prefix, shape in self._shapes.items()
        ]

    @property
    def layout(self) -> Layout:
        return self.matrices[0].layout

    def load(self, *matrices: PackedWeight) -> None:
        # On the CPU, arranging waits for the first call: most models are on their way to a GPU or a file.
        self._hold(matrices)
        if matrices[0].values.is_cuda:
            self._ready()

    def to_dense(self) -> nn.Module:
        raise NotImplementedError

    def extra_repr(self) -> str:
        shapes = (f"{rows} x {columns}" for rows, columns, _ in self._shapes.values())
        return ", ".join([*shapes, self.format.name])

    def _arranged(self) -> Sequence[PackedWeight]:
        return [(arrange if self.format.sparse else unpacked)(matrix) for matrix in self.matrices]

    def _stored(self) -> Sequence[PackedWeight]:
        return [stored(matrix) for matrix in self.matrices]

    def _ready(self) -> list[PackedWeight]:
        """The matrices, in the form that is fastest on their device."""
        if self.layout == "stored" and not torch.compiler.is_compiling():
            with torch.inference_mode(False):  # the result outlives the caller's inference mode
                self._hold(self._arranged())
        return self.matrices

    def _hold(self, matrices: Sequence[PackedWeight]) -> None:
        named = dict(zip(self._shapes, matrices, strict=True))
        self._shapes = {prefix: (x.rows, x.columns, x.layout) for prefix, x in named.items()}
        for prefix, matrix in named.items():
            for part in PARTS:
                setattr(self, prefix + part, getattr(matrix, part))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Serve `.to()` and its kin: another device or dtype may need another layout."""
        first = self.matrices[0]
        after = fn(before := first.values.new_empty(0, dtype=first.dtype))
        moves = (after.device, after.dtype) != (before.device, before.dtype)
        if moves:
            self._hold(self._stored())
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if moves:
            self.load(*self.matrices)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for own, matrix in zip(self._shapes, self._stored(), strict=True):
            parts = zip(PARTS, matrix, strict=False)
            destination.update({prefix + own + name: part for name, part in parts if part is not None})
        # A layer that is still to be loaded asks for none.
        for name, shape in () if matrix.values.is_meta else self.placeholders.items():
            destination[prefix + name] = matrix.values.new_zeros(shape, dtype=torch.uint8)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        self._hold(self._stored())
        for name in self.placeholders:
            state_dict.pop(prefix + name, None)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self.load(*self.matrices)


class PackedLinear(PackedLayer):
    bias: nn.Parameter | None

    def __init__(self, plain: nn.Module, format: WeightFormat = PACKED) -> None:
        """Take the shape and the bias of an `nn.Linear` or `Conv1D`."""
        weight, transposed = plain.get_parameter("weight"), isinstance(plain, Conv1D)
        super().__init__(
            format, {"": (shape := weight.T.shape if transposed else weight.shape)}, weight.dtype
        )
        self.transposed, (self.out_features, self.in_features) = transposed, shape
        self.register_parameter("bias", getattr(plain, "bias", None))
        self.train(plain.training)

    @property
    def weight(self) -> Tensor:
        """A dense copy, for the model code that reads a layer's weight instead of calling the layer."""
        dense = unpack(*self._stored())
        return dense.T if self.transposed else dense

    def to_dense(self) -> nn.Module:
        rows, columns = self.out_features, self.in_features
        with torch.device("meta"):
            dense = Conv1D(rows, columns) if self.transposed else nn.Linear(columns, rows)
        dense.register_parameter("weight", nn.Parameter(self.weight.contiguous()))
        dense.register_parameter("bias", self.bias)
        return dense.train(self.training)


class SparseLinear(PackedLinear):
    """A 2:4 linear layer."""

    def forward(self, x: Tensor) -> Tensor:
        return sparse_linear(x, self._ready()[0], self.bias)


class DenseLinear(PackedLinear):
    """A rounded layer that keeps every weight. Only FP8 on a recent GPU runs without being unpacked."""

    def forward(self, x: Tensor) -> Tensor:
        weight = self._ready()[0]
        if weight.layout == "stored" and self._runs_in_fp8() and not x.requires_grad:
            assert weight.scale is not None
            codes, scales = fp8_activations(x.reshape(-1, weight.columns), sparse=False)
            matrix = weight.values.view(codes.dtype).T
            y = torch._scaled_mm(codes, matrix, scales, weight.scale.float()[None], out_dtype=weight.dtype)
            return (y if self.bias is None else y + self.bias).view(*x.shape[:-1], weight.rows)
        return F.linear(self.format.round_inputs(x), dense_values(weight), self.bias)

    def _arranged(self) -> Sequence[PackedWeight]:
        return self.matrices if self._runs_in_fp8() else super()._arranged()

    def _runs_in_fp8(self) -> bool:
        values, _, _, format, rows, columns, _ = weight = self.matrices[0]
        fits = (
            format.rounds_activations and weight.dtype == torch.bfloat16 and not (rows % 16 or columns % 16)
        )
        return fits and values.is_cuda and torch.cuda.get_device_capability(values.device) >= (8, 9)


def dense_values(weight: PackedWeight) -> Tensor:
    return weight.values if weight.layout == "unpacked" else unpack(weight)
