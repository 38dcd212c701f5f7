"""Counting by group: which pattern a mask follows, and how two masks differ."""

from collections.abc import Iterable

import torch

from maskllm.errors import UserError
from maskllm.masks.mask import LayerMask, Mask
from maskllm.patterns import Pattern

GROUP_SIZES = (4, 8, 16)
# Masks taken from `weight != 0` have a few groups that are not full. Unstructured ones have many.
MIN_FILL = 0.8


def group_counts(flags: torch.Tensor, group: int) -> torch.Tensor:
    """How many flags are set in each run of `group` along the last axis."""
    columns = flags.reshape(-1, group).view(torch.uint8).unbind(1)
    counts = columns[0].clone()
    for column in columns[1:]:  # far faster than sum() over so short an axis
        counts += column
    return counts


def infer_pattern(entries: Iterable[LayerMask]) -> Pattern | None:
    """The N:M pattern that all these layers follow, for files that do not say."""
    entries = list(entries)
    density = sum(entry.kept() for entry in entries) / sum(entry.size for entry in entries)
    for group in GROUP_SIZES:
        fullest = 0
        for entry in entries:
            keep = entry.inputs_last()
            fullest = group if keep.shape[-1] % group else max(fullest, int(group_counts(keep, group).max()))
            if fullest == group:
                break
        if 0 < fullest < group and density >= MIN_FILL * fullest / group:
            return Pattern(fullest, group)
    return None


def compared_group(a: Mask, b: Mask) -> int:
    """The size of the groups in which two masks are compared: single weights unless both share one."""
    return a.pattern.group if a.pattern and b.pattern and a.pattern.group == b.pattern.group else 1


def difference(a: Mask, b: Mask) -> dict[str, float]:
    """For each layer, the share of groups that differ. A layer that a mask lacks counts as all ones."""
    if not set(a.names) & set(b.names):
        raise UserError("The two masks have no layer in common. Compare masks of the same model.")
    group, shares = compared_group(a, b), {}
    for name in dict.fromkeys(a.names + b.names):
        # An .npz that was read without its model is flat, and takes the other mask's shape.
        first, *other = sorted((m.entries[name] for m in (a, b) if name in m), key=lambda e: -len(e.shape))
        bits = ~first.bits
        for second in other:
            if second.bits.size != first.bits.size or second.shape not in (first.shape, (second.size,)):
                raise UserError(
                    f"{name} is {list(first.shape)} in one mask and {list(second.shape)} in the other. "
                    "Compare masks of the same model."
                )
            bits = first.bits ^ second.bits
        counts = group_counts(LayerMask(bits, first.shape, first.transposed).inputs_last(), group)
        shares[name] = int(counts.count_nonzero()) / counts.numel()
    return shares
