"""The two kernels' compile-time settings, and how each is launched. The .cu files explain the names."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from maskllm.kernels.sparse_linear import driver
from maskllm.kernels.sparse_linear.compiler import architecture, compile_kernel, kernel_source
from maskllm.kernels.sparse_linear.packing import PackedWeight
from maskllm.kernels.sparse_linear.routing import MOST_EXPERTS
from maskllm.kernels.sparse_linear.tiles import TILE, Encoding, ceil_div

LINE_BYTES = 128
_SIXTEEN_BITS = Encoding()


class Operands(NamedTuple):
    """`x` and `y` are matrices whose rows are contiguous and start on 16 bytes; the weight is tiled."""

    x: Tensor
    y: Tensor
    weight: PackedWeight
    bias: Tensor | None = None
    x_scale: Tensor | None = None  # of x in FP8
    runs: Tensor | None = None  # from `route`, if the weight is a stack of experts
    experts: int = 1
    gated: bool = False

    @property
    def encoding(self) -> Encoding:
        return Encoding(
            self.weight.format.bits, self.weight.layout == "fp8 tiles", self.runs is not None, self.gated
        )

    @property
    def features(self) -> int:
        return self.weight.rows // self.experts

    @property
    def sizes(self) -> list[int]:
        return [self.y.stride(0), len(self.x if self.runs is None else self.runs), self.features]

    def jobs(self, tokens: int, features: int) -> int:
        """The most jobs of this size that there can be: each run may end in one that it does not fill."""
        further = 0 if self.runs is None else len(self.runs) - 1
        return (ceil_div(len(self.x), tokens) + further) * ceil_div(self.features, features)


def new_result(x: Tensor, weight: PackedWeight) -> Tensor:
    y = x.new_empty(x.shape[0], weight.rows + -weight.rows % 8, dtype=weight.dtype)
    return y[:, : weight.rows] if weight.rows % 8 else y


@dataclass(frozen=True)
class Ampere:
    slices: int
    octets: int
    across: int
    down: int
    depth: int
    stages: int
    encoding: Encoding = _SIXTEEN_BITS

    cluster = 1

    @property
    def tokens(self) -> int:
        return 8 * self.octets * self.down

    @property
    def features(self) -> int:
        return 16 * self.slices * self.across

    @property
    def threads(self) -> int:
        return 32 * self.across * self.down * self.depth

    @property
    def shared_bytes(self) -> int:
        stage = self.tokens * LINE_BYTES + self.features * self.encoding.tile_bytes // TILE
        stages = self.stages * ceil_div(self.depth * stage, LINE_BYTES) * LINE_BYTES
        return max(stages, self.depth * 4 * self.tokens * (self.features + 4))

    def source(self, dtype: torch.dtype) -> str:
        return _source(self, ["ampere.cu"], dtype)

    def launch(self, kernel: driver.Kernel, operands: Operands) -> None:
        x, jobs = operands.x, operands.jobs(self.tokens, self.features)
        blocks = min(jobs, kernel.resident) if self.encoding.grouped else jobs
        tensors = [x, operands.y, *operands.weight[:3], operands.bias, operands.runs]
        kernel.launch(blocks, [], tensors, [x.stride(0), *operands.sizes, x.shape[1]])


@dataclass(frozen=True)
class Hopper:
    """`depth` must divide the weight's count of tiles a band, and leave each part of a split a step."""

    groups: int
    bands: int
    tokens: int
    depth: int
    stages: int
    split: int = 1
    share_x: int = 1
    share_w: int = 1
    encoding: Encoding = _SIXTEEN_BITS

    @property
    def features(self) -> int:
        return TILE * self.groups * self.bands

    @property
    def cluster(self) -> int:
        return self.split * self.share_x * self.share_w

    @property
    def group_registers(self) -> int:
        """What a multiplying thread takes from the loading warps, when its sums need more than its share."""
        crowded = self.groups == 2 and self.bands * self.tokens > (192 if self.encoding.widened else 256)
        return 232 if crowded else 0

    @property
    def threads(self) -> int:
        return 128 * self.groups + (128 if self.group_registers else 64)

    @property
    def chunk(self) -> int:
        sizes = (16,) if self.encoding.grouped and self.tokens <= 64 else (32, 16)
        whole = [size for size in sizes if self.tokens % size == 0]
        return next((size for size in whole if self.bands * self.tokens // size >= self.split), 8)

    @property
    def stage_bytes(self) -> int:
        return self.depth * (self.tokens * LINE_BYTES + self.groups * self.bands * self.encoding.tile_bytes)

    @property
    def shared_bytes(self) -> int:
        chunk_bytes = self.groups * self.chunk * LINE_BYTES
        owned = ceil_div(self.bands * self.tokens // self.chunk, self.split)
        partials = owned * (self.split - 1) * 2 * chunk_bytes
        header = (3072 if self.encoding.fp8_x else 1024) + 4 * MOST_EXPERTS * self.encoding.grouped
        return header + 2 * chunk_bytes + max(self.stages * self.stage_bytes, partials)

    def source(self, dtype: torch.dtype) -> str:
        widths = range(self.chunk, self.tokens + 1, self.chunk) if self.encoding.grouped else [self.tokens]
        # Two small blocks share a multiprocessor, so that one kernel's start overlaps another's end.
        small = self.shared_bytes <= 113 << 10 and self.groups <= 2 and self.bands * self.tokens <= 96
        return _source(
            self,
            ["hopper.cuh", "hopper_load.cuh", "hopper_store.cuh", "hopper.cu"],
            dtype,
            threads=self.threads,
            blocks=2 if small else 1,
            chunk=self.chunk,
            group_registers=self.group_registers,
            each_width=" ".join(map(_multiply, widths)),
        )

    def launch(self, kernel: driver.Kernel, operands: Operands) -> None:
        x, y, weight = operands[:3]
        box = self.chunk if self.encoding.grouped else self.tokens // self.share_x
        boxes = (x, box), (x, len(x) % box or box), (y, self.chunk)
        maps = [driver.tensor_map(m.data_ptr(), *m.shape, m.stride(0), m.itemsize, rows) for m, rows in boxes]
        jobs = operands.jobs(self.tokens * self.share_w, self.features * self.share_x)
        clusters = jobs if self.split > 1 else min(jobs, kernel.resident)
        tensors = [y, *weight[:3], operands.bias, operands.x_scale, operands.runs]
        kernel.launch(clusters, maps, tensors, [*operands.sizes, weight.values.shape[1]])


Variant = Ampere | Hopper


def _multiply(width: int) -> str:
    count, names = width // 2, [f"%{i}" for i in range(width // 2 + 7)]
    sums, four, three = (", ".join(part) for part in (names[:count], names[count:-3], names[-3:]))
    accumulators = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    return f'MULTIPLY({width}, "{{{sums}}}", "{four}", "{three}", {accumulators})'


def _source(variant: Variant, files: list[str], dtype: torch.dtype, **more: int | str) -> str:
    settings = vars(variant) | variant.encoding._asdict() | more
    del settings["encoding"]
    return kernel_source(files, dtype, shared_bytes=variant.shared_bytes, **settings)


def build(variant: Variant, dtype: torch.dtype, device: int) -> bytes:
    return compile_kernel(variant.source(dtype), architecture(device) + "a" * isinstance(variant, Hopper))


@cache
def load(variant: Variant, dtype: torch.dtype, device: int) -> driver.Kernel:
    code = build(variant, dtype, device)
    return driver.Kernel(code, "sparse_product", variant.threads, variant.shared_bytes, variant.cluster)


def launch(variant: Variant, operands: Operands) -> None:
    """Start `y = x @ W.T + bias` on the current stream. The operands' device must be the current one."""
    device = operands.x.get_device()
    driver.bind_context(device)
    variant.launch(load(variant, operands.y.dtype, device), operands)
