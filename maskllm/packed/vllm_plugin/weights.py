"""A packed matrix as the parameters of one of vLLM's layers."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger

from maskllm.errors import UserError
from maskllm.kernels.sparse_linear.linear import kernel_name
from maskllm.kernels.sparse_linear.packing import (
    COLUMNS_PER_BYTE,
    Layout,
    PackedWeight,
    check_packed,
    stored_tensors,
)
from maskllm.kernels.sparse_linear.tiles import PADDING_PLACES
from maskllm.model.weight_format import WeightFormat
from maskllm.packed.layer import PARTS

logger = init_logger("vllm.maskllm")  # vLLM prints only the loggers under its own name


class LayerMatrix:
    """The layer holds the tensors, so that vLLM can move them. This holds what they stand for."""

    def __init__(self, name: str, format: WeightFormat, prefix: str = "") -> None:
        self.name, self.format, self.prefix = name, format, prefix
        # `--load-format dummy`, for benchmarks, does not know how to make up a packed weight.
        self._dummy = get_current_vllm_config().load_config.load_format == "dummy"

    def create(
        self, layer: Any, rows: int, columns: int, is_cut: bool, dtype: torch.dtype
    ) -> list[nn.Parameter]:
        """`is_cut` says that tensor parallelism has shared the columns out."""
        format, unit = self.format, self.format.group or COLUMNS_PER_BYTE
        if is_cut and columns % unit:
            raise UserError(
                f"Tensor parallelism leaves {self.name} {columns} inputs a GPU, and {format.name} needs a "
                f"multiple of {unit}. Use fewer GPUs a replica, or export in another format."
            )
        parts = stored_tensors(format, rows, columns, dtype, format.sparse)
        self._shape: tuple[int, int, Layout] = rows, columns, "stored"
        self._parts = tuple(parts)
        # Zero is no valid place or scale, so a part that the checkpoint lacks is caught after loading.
        for part, (shape, kind) in parts.items():
            setattr(layer, self.prefix + part, frozen(torch.zeros(shape, dtype=kind)))
        return [getattr(layer, self.prefix + part) for part in parts]

    def get(self, layer: Any) -> PackedWeight:
        values, meta, scale = (getattr(layer, self.prefix + x) if x in self._parts else None for x in PARTS)
        assert values is not None
        return PackedWeight(values, meta, scale, self.format, *self._shape)

    def loaded(self, layer: Any) -> PackedWeight:
        weight = self.get(layer)
        if self._dummy:
            _make_up(weight)
        check_packed(self.name, weight)
        if self.format.sparse:
            kernel = kernel_name(weight.values.device, weight.dtype, self.format)
            logger.info_once("maskllm packed layers run on: %s, as %s", kernel, self.format.name)
        return weight

    def hold(self, layer: Any, weight: PackedWeight) -> None:
        self._shape = weight.rows, weight.columns, weight.layout
        for part in self._parts:
            setattr(layer, self.prefix + part, frozen(getattr(weight, part).data))


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def _make_up(weight: PackedWeight) -> None:
    if weight.meta is not None:
        weight.meta.data.fill_(PADDING_PLACES)
    if weight.scale is not None:
        codes = weight.values.data.random_(256)
        if weight.format.bits == 8:
            codes &= 0b1011_1111  # below 2, and so never NaN
        weight.scale.data.fill_(2**-10)
