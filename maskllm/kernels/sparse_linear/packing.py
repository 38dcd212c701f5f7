"""The stored form of a 2:4 matrix, which no kernel depends on.

`values` holds the two kept weights of each group of 4, in order: as they are, as e4m3 bytes, or as two
4-bit codes in a byte. `meta` [rows, columns / 8] holds 4 bits a group, the earlier group in a byte's low
half: the place of the first kept weight in the low 2 bits and that of the second, always larger, in the high
2. All tensors can be cut along either axis, which is how engines fuse and shard them.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from maskllm.errors import UserError
from maskllm.model.weight_format import FP8, PACKED, WeightFormat

COLUMNS_PER_BYTE = 8
Layout = Literal["stored", "unpacked", "tiles", "fp8 tiles"]


class PackedWeight(NamedTuple):
    """A [rows, columns] matrix. One without `meta` keeps every weight, in a dense format."""

    values: Tensor
    meta: Tensor | None
    scale: Tensor | None
    format: WeightFormat
    rows: int
    columns: int
    layout: Layout = "stored"

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that it computes in. Codes are uint8, so that no cast touches them."""
        return self.values.dtype if self.scale is None else self.scale.dtype


def stored_tensors(
    format: WeightFormat, rows: int, columns: int, dtype: torch.dtype, sparse: bool = True
) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype of each tensor that a file holds for a layer."""
    kept = columns // 2 if sparse else columns
    found: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
        "values": ((rows, kept * format.bits // 8), torch.uint8) if format.rounds else ((rows, kept), dtype)
    }
    if sparse:
        found["meta"] = (rows, columns // COLUMNS_PER_BYTE), torch.uint8
    if format.rounds:
        found["scale"] = (rows, -(-columns // format.group)) if format.group else (rows,), dtype
    return found


def pack(weight: Tensor, keep: Tensor | None = None, format: WeightFormat = PACKED) -> PackedWeight:
    """Pack a [rows, columns] matrix, rounded as `format.round` does.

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
    return _encode(weight, join_nibbles(first | second << 2), format)


def pack_dense(weight: Tensor, format: WeightFormat = FP8) -> PackedWeight:
    """Round every weight of a matrix."""
    return _encode(weight.detach(), None, format)


def unpack(weight: PackedWeight) -> Tensor:
    """Return the dense matrix of a stored weight, with zeros in the dropped places."""
    values, format = weight.values, weight.format
    if format.rounds:
        codes = (
            split_nibbles(values).to(torch.int8) - 8 if format.bits == 4 else values.view(torch.float8_e4m3fn)
        )
        values = codes.to(weight.dtype)
    if weight.meta is not None:
        places = _places(weight.meta)
        dense = values.new_zeros(weight.rows, weight.columns // 4, 4)
        values = dense.scatter_(2, places, values.reshape(places.shape)).flatten(1)
    return values if weight.scale is None else values * _each_scale(weight)


def stored_values(dense: Tensor, weight: PackedWeight) -> Tensor:
    """The `values` that hold a dense matrix, at the places and with the scales of `weight`."""
    format = weight.format
    if format.rounds:
        dense = format.codes(dense.float() / _each_scale(weight))
    if weight.meta is not None:
        dense = dense.reshape(weight.rows, weight.columns // 4, 4).gather(2, _places(weight.meta)).flatten(1)
    if format.bits == 4:
        return join_nibbles((dense + 8).to(torch.uint8))
    return dense.to(torch.float8_e4m3fn).view(torch.uint8) if format.rounds else dense


def join_nibbles(nibbles: Tensor) -> Tensor:
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def split_nibbles(pairs: Tensor) -> Tensor:
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


def check_packed(name: str, weight: PackedWeight) -> None:
    """Refuse a damaged layer: tensor cores compute garbage, silently, from places out of order."""
    if problem := _problem(weight):
        raise UserError(f"The packed layer {name} {problem}, so the model is damaged. Export it again.")


def _problem(weight: PackedWeight) -> str | None:
    format, meta, scale = weight.format, weight.meta, weight.scale
    wanted = stored_tensors(format, weight.rows, weight.columns, weight.dtype, meta is not None)
    for part, (shape, dtype) in wanted.items():
        found = getattr(weight, part)
        if found.shape != shape:
            return f"has {part} of shape {tuple(found.shape)} for {weight.rows} x {weight.columns} weights"
        if found.dtype != dtype or not weight.dtype.is_floating_point:
            return f"has {part} of type {found.dtype}"
    if scale is not None and not format.valid_scales(scale):
        return f"has scales that are missing or are not those of {format.name}"
    if meta is not None and ((meta & 3 >= meta >> 2 & 3) | (meta >> 4 & 3 >= meta >> 6)).any():
        return "has places that are missing or are not 2:4"
    return None


def _encode(dense: Tensor, meta: Tensor | None, format: WeightFormat) -> PackedWeight:
    scale = None
    if format.rounds:
        scale = format.scales(dense).to(dense.dtype)
        scale = scale if format.group else scale[:, 0]
    weight = PackedWeight(dense, meta, scale, format, *dense.shape)
    return weight._replace(values=stored_values(dense, weight))


def _each_scale(weight: PackedWeight) -> Tensor:
    assert weight.scale is not None
    return weight.format.spread(
        weight.scale if weight.format.group else weight.scale[:, None], weight.columns
    )


def _places(meta: Tensor) -> Tensor:
    places = torch.stack([meta & 3, meta >> 2 & 3, meta >> 4 & 3, meta >> 6], dim=-1)
    return places.view(meta.shape[0], 2 * meta.shape[1], 2).long()
