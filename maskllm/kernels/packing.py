"""The stored form of a 2:4 matrix, which no kernel depends on.

`values` [rows, columns / 2] holds the two kept weights of each group of 4, in order. `meta`
[rows, columns / 8] holds 4 bits a group, the earlier group in a byte's low half: the place of the first
kept weight in the low 2 bits and that of the second, always larger, in the high 2. Both can be cut along
either axis, which is how engines fuse and shard them.
"""

import torch
from torch import Tensor

from maskllm.errors import UserError
from maskllm.kernels.fp8 import from_fp8, valid_scales

COLUMNS_PER_BYTE = 8


def pack(weight: Tensor, keep: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return (values, meta) of a [rows, columns] matrix.

    `keep` marks up to 2 weights in each group of 4, and the others are dropped. Without it the matrix must
    already have at least 2 zeros in each group.
    """
    if weight.dim() != 2 or weight.shape[1] % COLUMNS_PER_BYTE:
        raise UserError(
            f"A weight of shape {tuple(weight.shape)} cannot be packed. "
            f"Give a matrix whose input width is a multiple of {COLUMNS_PER_BYTE}."
        )
    rows, columns = weight.shape
    weight = weight.detach()
    if keep is None:
        keep = weight != 0
    elif keep.shape == weight.shape:
        keep = keep.to(weight.device, torch.bool)
        weight = weight.masked_fill(~keep, 0)
    else:
        raise UserError(f"A mask of shape {tuple(keep.shape)} does not fit a {rows} x {columns} weight.")
    a, b, c, d = keep.reshape(rows, columns // 4, 4).to(torch.uint8).unbind(-1)
    count = a + b + c + d
    if bad := int((count > 2).sum()):
        raise UserError(
            f"The weight is not 2:4 sparse: {bad} of its {count.numel()} groups of 4 keep more than 2. "
            "Prune it to 2:4 first."
        )
    # A group that keeps fewer than 2 stores its earliest zeros as well.
    b = b | (count + 1 - a < 2) | ((count < 2) & (a == 1))
    a = a | (count < 2)
    first, second = (1 - a) * (2 - b), 3 - (1 - d) * (2 - c)
    codes = first | second << 2
    meta = codes[:, 0::2] | codes[:, 1::2] << 4
    return kept_values(weight, meta), meta


def unpack(values: Tensor, meta: Tensor, scale: Tensor | None = None) -> Tensor:
    """Return the dense matrix, with zeros in the dropped places. Only fp8 values have a `scale`."""
    if scale is not None:
        values = from_fp8(values, scale)
    rows, half = values.shape
    dense = values.new_zeros(rows, half // 2, 4)
    return dense.scatter_(2, _places(meta), values.reshape(rows, half // 2, 2)).view(rows, 2 * half)


def kept_values(weight: Tensor, meta: Tensor) -> Tensor:
    """Return the entries of a dense matrix at the places that `meta` names."""
    rows, columns = weight.shape
    return weight.reshape(rows, columns // 4, 4).gather(2, _places(meta)).view(rows, columns // 2)


def check_packed(
    name: str, values: Tensor, meta: Tensor, rows: int, columns: int, scale: Tensor | None = None
) -> None:
    """Refuse a damaged pair: tensor cores compute garbage, silently, from places out of order."""
    if values.shape != (rows, columns // 2) or meta.shape != (rows, columns // COLUMNS_PER_BYTE):
        problem = f"has values {tuple(values.shape)} and places {tuple(meta.shape)} for {rows} x {columns}"
    elif meta.dtype != torch.uint8:
        problem = f"has places of type {meta.dtype}"
    elif not (values.is_floating_point() if scale is None else values.dtype == torch.uint8):
        problem = f"has values of type {values.dtype}"
    elif scale is not None and not (scale.shape == (rows,) and valid_scales(scale)):
        problem = "has scales that are missing or are not powers of two"
    elif ((meta & 3 >= meta >> 2 & 3) | (meta >> 4 & 3 >= meta >> 6)).any():
        problem = "has places that are missing or are not 2:4"
    else:
        return
    raise UserError(f"The packed layer {name} {problem}, so the model is damaged. Export it again.")


def _places(meta: Tensor) -> Tensor:
    places = torch.stack([meta & 3, meta >> 2 & 3, meta >> 4 & 3, meta >> 6], dim=-1)
    return places.view(meta.shape[0], 2 * meta.shape[1], 2).long()
