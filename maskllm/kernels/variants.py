"""The two kernels' compile-time settings, and how each is launched. The .cu files explain the names."""

from ctypes import c_int, c_int64, c_void_p
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maskllm.kernels import driver
from maskllm.kernels.compiler import compile_kernel
from maskllm.kernels.tiles import TILE

_LINE_BYTES = 128


def tile_bytes(fp8: bool) -> int:
    return (2048 if fp8 else 4096) + 512


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Operands(NamedTuple):
    """`x` and `y` are matrices whose rows are contiguous and start on 16 bytes; the weight is tiled."""

    x: Tensor
    y: Tensor
    values: Tensor
    meta: Tensor
    scale: Tensor | None
    bias: Tensor | None

    def weight_pointers(self) -> list[Any]:
        return [c_void_p(0 if tensor is None else tensor.data_ptr()) for tensor in self[2:]]


def new_result(x: Tensor, features: int) -> Tensor:
    y = x.new_empty(x.shape[0], features + -features % 8)
    return y[:, :features] if features % 8 else y


@dataclass(frozen=True)
class Ampere:
    slices: int
    octets: int
    across: int
    down: int
    depth: int
    stages: int
    fp8: bool = False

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
        stage = self.tokens * _LINE_BYTES + self.features * tile_bytes(self.fp8) // TILE
        return self.depth * max(self.stages * stage, 4 * self.tokens * (self.features + 4))

    def source(self, dtype: torch.dtype) -> str:
        return _source(["ampere.cu"], dtype, shared_bytes=self.shared_bytes, **asdict(self))

    def plan(self, operands: Operands, resident: int) -> tuple[int, list[Any]]:
        x, y = operands.x, operands.y
        (tokens, inputs), features = x.shape, y.shape[1]
        blocks = ceil_div(tokens, self.tokens) * ceil_div(features, self.features)
        pointers = [c_void_p(x.data_ptr()), c_void_p(y.data_ptr()), *operands.weight_pointers()]
        sizes = [c_int64(x.stride(0)), c_int64(y.stride(0)), c_int(tokens), c_int(features), c_int(inputs)]
        return blocks, pointers + sizes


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
    fp8: bool = False

    @property
    def features(self) -> int:
        return TILE * self.groups * self.bands

    @property
    def cluster(self) -> int:
        return self.split * self.share_x * self.share_w

    @property
    def group_registers(self) -> int:
        """What a multiplying thread takes from the loading warps, when its sums need more than its share."""
        return 232 if self.groups == 2 and self.bands * self.tokens > (192 if self.fp8 else 256) else 0

    @property
    def threads(self) -> int:
        return 128 * self.groups + (128 if self.group_registers else 64)

    @property
    def chunk(self) -> int:
        whole = [size for size in (32, 16) if self.tokens % size == 0]
        return next((size for size in whole if self.bands * self.tokens // size >= self.split), 8)

    @property
    def stage_bytes(self) -> int:
        return self.depth * (self.tokens * _LINE_BYTES + self.groups * self.bands * tile_bytes(self.fp8))

    @property
    def shared_bytes(self) -> int:
        chunk_bytes = self.groups * self.chunk * _LINE_BYTES
        owned = ceil_div(self.bands * self.tokens // self.chunk, self.split)
        partials = owned * (self.split - 1) * 2 * chunk_bytes
        return 1024 + 2 * chunk_bytes + max(self.stages * self.stage_bytes, partials)

    def source(self, dtype: torch.dtype) -> str:
        count = self.tokens // 2

        def operands(first: int, end: int) -> str:
            return ", ".join(f"%{i}" for i in range(first, end))

        # Two small blocks share a multiprocessor, so that one kernel's start overlaps another's end.
        small = self.shared_bytes <= 113 << 10 and self.groups <= 2 and self.bands * count <= 48
        return _source(
            ["hopper.cuh", "hopper.cu"],
            dtype,
            **asdict(self),
            shared_bytes=self.shared_bytes,
            threads=self.threads,
            blocks=2 if small else 1,
            chunk=self.chunk,
            group_registers=self.group_registers,
            shape=f'"m64n{self.tokens}k32"',
            sums=f'"{{{operands(0, count)}}}"',
            four_operands=f'"{operands(count, count + 4)}"',
            three_more=f'"{operands(count + 4, count + 7)}"',
            accumulators=", ".join(f'"+f"(d[{i}])' for i in range(count)),
        )

    def plan(self, operands: Operands, resident: int) -> tuple[int, list[Any]]:
        x, y = operands.x, operands.y
        (tokens, inputs), features = x.shape, y.shape[1]
        jobs = ceil_div(tokens, self.tokens * self.share_w) * ceil_div(features, self.features * self.share_x)
        box = self.tokens // self.share_x
        maps = [
            driver.tensor_map(x.data_ptr(), tokens, inputs, x.stride(0), box),
            driver.tensor_map(x.data_ptr(), tokens, inputs, x.stride(0), tokens % box or box),
            driver.tensor_map(y.data_ptr(), tokens, features, y.stride(0), self.chunk),
        ]
        sizes = [c_int(tokens), c_int(features), c_int(operands.values.shape[1])]
        return jobs if self.split > 1 else min(jobs, resident), maps + operands.weight_pointers() + sizes


Variant = Ampere | Hopper


def _source(files: list[str], dtype: torch.dtype, **settings: object) -> str:
    settings |= {"half": int(dtype == torch.float16), "fp8": int(bool(settings["fp8"]))}
    lines = [f"#define {name.upper()} {value}" for name, value in settings.items()]
    return "\n".join(lines + [Path(__file__).with_name(name).read_text() for name in ["common.cuh", *files]])


def build(variant: Variant, dtype: torch.dtype, device: int) -> bytes:
    major, minor = torch.cuda.get_device_capability(device)
    return compile_kernel(
        variant.source(dtype), f"sm_{major}{minor}{'a' if isinstance(variant, Hopper) else ''}"
    )


@cache
def load(variant: Variant, dtype: torch.dtype, device: int) -> driver.Kernel:
    return driver.Kernel(
        build(variant, dtype, device), variant.threads, variant.shared_bytes, variant.cluster
    )


def launch(variant: Variant, operands: Operands) -> None:
    """Start `y = x @ W.T + bias` on the current stream. The operands' device must be the current one."""
    device = operands.x.get_device()
    driver.bind_context(device)
    kernel = load(variant, operands.x.dtype, device)
    clusters, arguments = variant.plan(operands, kernel.resident_clusters)
    kernel.launch(clusters, torch._C._cuda_getCurrentRawStream(device), arguments)
