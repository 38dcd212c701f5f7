"""How each packed format rounds a layer's weights. Learning, files, kernels and vLLM all follow this.

Scales have so few bits that every rounded weight is exact in bf16, fp16 and fp32, and rounding it again
changes nothing. So a model that holds rounded weights is packed without any further loss.
"""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

FP8_LARGEST = 448.0
INT4_GROUP = 64
CPU_VALUES = 1 << 20  # at once. Larger temporaries come fresh from the system, several times as slowly


@dataclass(frozen=True)
class WeightFormat:
    """Kept weights stay as they are. The subclasses round: a weight is its code times its scale."""

    name: str
    bits: int = 16  # of each kept weight
    group: int | None = None  # how many neighbouring inputs share a scale; None for the whole row
    rounds_activations: bool = False
    finest: float = 0  # the step between weights at the smallest scale
    largest: float = math.inf  # the largest weight at the largest scale
    sparse: bool = True  # or else it keeps every weight

    @property
    def rounds(self) -> bool:
        return self.bits < 16

    @property
    def bits_per_weight(self) -> float:
        """Stored bits for each weight of the dense matrix: the kept ones, their places and the scales."""
        return (self.bits / 2 + 1 if self.sparse else self.bits) + (16 / self.group if self.group else 0)

    def scales(self, weight: Tensor) -> Tensor:
        """The float32 scales of a [rows, inputs] weight, as [rows, groups]."""
        raise NotImplementedError

    def codes(self, scaled: Tensor) -> Tensor:
        """The nearest code, in float32, to each weight that has been divided by its scale."""
        raise NotImplementedError

    def valid_scales(self, scales: Tensor) -> bool:
        """Whether `scales` could have come from this format. The kernels are exact only for those."""
        peaks = scales.float().reshape(-1, 1) * (-8 if self.bits == 4 else FP8_LARGEST)
        return torch.equal(self.scales(peaks).flatten(), scales.float().flatten())

    def holds(self, weight: Tensor) -> bool:
        """Whether the scales reach far enough to clip none of these weights, and round few to zero."""
        if not self.rounds:
            return True
        sizes = weight.detach().abs()
        kept = max(int(sizes.count_nonzero()), 1)
        usual = float(sizes.sum(dtype=torch.float32)) / kept
        return float(sizes.max()) <= self.largest and not 0 < usual < 2 * self.finest

    def spread(self, scales: Tensor, inputs: int) -> Tensor:
        """[rows, groups] scales in a shape that multiplies a [rows, inputs] weight."""
        if self.group is None:
            return scales
        return scales[..., None].expand(*scales.shape, self.group).flatten(-2)[..., :inputs]

    def round(self, weight: Tensor, scales: Tensor | None = None) -> Tensor:
        """What an export holds for a [rows, inputs] weight whose pruned places are zero, in its dtype."""
        if not self.rounds:
            return weight
        if scales is None and weight.is_cpu and weight.numel() > CPU_VALUES and weight.shape[-2] > 1:
            rounded, step = torch.empty_like(weight), max(CPU_VALUES // weight[..., 0, :].numel(), 1)
            for out, rows in zip(rounded.split(step, -2), weight.split(step, -2), strict=True):
                out.copy_(self.round(rows))
            return rounded
        each = self.spread(self.scales(weight) if scales is None else scales, weight.shape[-1])
        return (self.codes(weight.float() / each) * each).to(weight.dtype)

    def round_inputs(self, x: Tensor) -> Tensor:
        """What a layer in this format multiplies its weights by."""
        return round_activations(x, self.sparse) if self.rounds_activations else x


class Fp8Format(WeightFormat):
    """e4m3 numbers, and a power of two for each row."""

    def scales(self, weight: Tensor) -> Tensor:
        return fp8_scales(weight).clamp(2**-15, 2**7)

    def codes(self, scaled: Tensor) -> Tensor:
        return scaled.clamp(-FP8_LARGEST, FP8_LARGEST).to(torch.float8_e4m3fn).float()


class Int4Format(WeightFormat):
    """Whole numbers from -8 to 7. A scale's sign makes its group's largest weight -8, so all 16 are used."""

    def scales(self, weight: Tensor) -> Tensor:
        width = min(INT4_GROUP, weight.shape[-1])
        groups = F.pad(weight, (0, -weight.shape[-1] % width)).unflatten(-1, (-1, width))
        low, high = groups.amin(-1).float(), groups.amax(-1).float()
        size = (torch.maximum(-low, high) / 8).clamp(2**-20, 2**11)
        # 5 significant bits, times a code's 3, fill bf16's 8.
        size = ((size.view(torch.int32) + (1 << 18)) & -(1 << 19)).view(torch.float32)
        return torch.where(high > -low, -size, size)

    def codes(self, scaled: Tensor) -> Tensor:
        return scaled.round().clamp(-8, 7)


PACKED = WeightFormat("packed")
FP8 = Fp8Format("packed-fp8", 8, finest=2**-24, largest=FP8_LARGEST * 2**7)
FP8_DYNAMIC = replace(FP8, name="packed-fp8-dynamic", rounds_activations=True)
INT4 = Int4Format("packed-int4", 4, INT4_GROUP, finest=2**-20, largest=8 * 2**11)
WEIGHT_FORMATS = {format.name: format for format in (PACKED, FP8, FP8_DYNAMIC, INT4)}
DENSE_FP8 = replace(FP8_DYNAMIC, name="fp8", sparse=False)
DENSE_INT4 = replace(INT4, name="int4", sparse=False)
FP8_WEIGHTS = replace(FP8, name="fp8-weights", sparse=False)  # the head of an export of version 2
DENSE_FORMATS = {format.name: format for format in (DENSE_FP8, DENSE_INT4, FP8_WEIGHTS)}


def weight_format(name: str) -> WeightFormat:
    """The format that `--format name` stores. `hf` and `npz` keep every bit, as `packed` does."""
    return PACKED if name in ("hf", "npz") else WEIGHT_FORMATS[name]


def fp8_scales(x: Tensor) -> Tensor:
    """For each row, the smallest power of two at which it fits in e4m3: a floating format needs no finer."""
    largest = x.abs().amax(-1, keepdim=True).float().clamp(min=2**-64)
    # 448 is 1.75 x 2^8, and the sum carries into the exponent where the mantissa is above 1.75.
    return ((largest.view(torch.int32) + 0x1FFFFF) & 0x7F800000).view(torch.float32) * 2**-8


def fp8_activations(x: Tensor, sparse: bool = True) -> tuple[Tensor, Tensor]:
    """Round each token's inputs to e4m3. Returns them, and the float32 scales as [..., 1].

    Dense layers run on vLLM's kernels, which scale a token's largest input to the largest code.
    """
    scales = (
        fp8_scales(x) if sparse else x.abs().amax(-1, keepdim=True).float().clamp(min=2**-9) / FP8_LARGEST
    )
    return (x.float() * scales.reciprocal()).to(torch.float8_e4m3fn), scales


def round_activations(x: Tensor, sparse: bool = True) -> Tensor:
    """The inputs that a format with `rounds_activations` multiplies. Gradients pass straight through."""
    codes, scales = fp8_activations(x.detach(), sparse)
    return x + ((codes.float() * scales).to(x.dtype) - x.detach())
