"""The mask of one layer, stored as one bit for each weight."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np
import numpy.typing as npt
import torch

from maskllm.model.patterns import Pattern

PROBE_SIZE = 128  # a probe is a sample of a layer's weights, by which a mask recognises its model
PROBE_TOLERANCE = 0.005  # more than rounding to bfloat16 changes (2**-8), less than fine-tuning does
GROUP_SIZES = (4, 8, 16)
MIN_FILL = 0.8  # an N:M mask read from zeros has a few groups that are not full; an unstructured one has many


@dataclass(frozen=True, eq=False)
class LayerMask:
    """The mask of one parameter."""

    bits: npt.NDArray[np.uint8]  # row-major in the parameter's shape, first weight in the highest bit
    shape: tuple[int, ...]  # flat when an .npz was read without its model
    transposed: bool = False
    probe: npt.NDArray[np.float32] | None = None  # the weights at `probe_places`, where they are known

    @classmethod
    def of(cls, keep: torch.Tensor, transposed: bool = False, weight: torch.Tensor | None = None) -> Self:
        bits = np.packbits(keep.detach().bool().cpu().numpy(), axis=None)
        # A tensor-parallel shard says nothing about the whole weight.
        probe = probe_of(weight) if weight is not None and weight.shape == keep.shape else None
        return cls(bits, tuple(keep.shape), transposed, probe)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def keep(self, device: torch.device | str = "cpu") -> torch.Tensor:
        if torch.device(device).type != "cpu":  # the bits travel, which are an eighth of the bytes
            places = (128 >> torch.arange(8, device=device)).byte()
            flags = (torch.tensor(self.bits, device=device)[:, None] & places).bool()
            return flags.view(-1)[: self.size].view(self.shape)
        return torch.from_numpy(np.unpackbits(self.bits, count=self.size).view(np.bool_)).view(self.shape)

    def inputs_last(self) -> torch.Tensor:
        return self.keep().mT if self.transposed else self.keep()

    def kept(self) -> int:
        return int(np.count_nonzero(np.unpackbits(self.bits, count=self.size)))

    def belongs_to(self, weight: torch.Tensor) -> bool:
        """Whether `weight` is the probed one, in any float type, before or after masking."""
        found = probe_of(weight)
        if self.probe is None or found is None:
            return True
        places = probe_places(self.size)
        kept = (self.bits[places // 8] >> (7 - places % 8)) & 1
        known = (kept == 1) & (self.probe != 0)  # an earlier mask may have made a zero
        error = np.linalg.norm((found - self.probe)[known])
        return bool(error <= PROBE_TOLERANCE * np.linalg.norm(self.probe[known]) + 1e-6)


def probe_places(size: int) -> npt.NDArray[np.int64]:
    """Flat positions spread over a tensor. The file format depends on them: never change them."""
    return np.arange(1, PROBE_SIZE + 1, dtype=np.int64) * 2_654_435_761 % size


def probe_of(weight: torch.Tensor) -> npt.NDArray[np.float32] | None:
    if weight.is_meta:
        return None
    places = torch.from_numpy(probe_places(weight.numel())).to(weight.device)
    return weight.detach().take(places).float().cpu().numpy()


def group_counts(flags: torch.Tensor, group: int) -> torch.Tensor:
    """How many flags are set in each run of `group` along the last axis."""
    columns = flags.reshape(-1, group).view(torch.uint8).unbind(1)
    counts = columns[0].clone()
    for column in columns[1:]:  # far faster than sum() over so short an axis
        counts += column
    return counts


def infer_pattern(entries: Collection[LayerMask]) -> Pattern | None:
    """The N:M pattern that all these layers follow, for files that do not say."""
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
