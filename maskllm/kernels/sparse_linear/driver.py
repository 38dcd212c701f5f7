"""Loads and launches compiled kernels through the CUDA driver."""

from contextlib import suppress
from ctypes import c_int, c_void_p
from functools import lru_cache
from typing import Any

import torch

with suppress(ImportError):  # PyTorch's CPU builds lack it, and then no kernel runs
    from cuda.bindings import driver as cu


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != cu.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"A CUDA driver call failed with {result[0].name}")
    return result[-1]


def bind_context(device: int) -> None:
    """Give this thread a context: PyTorch does so only at its first runtime call there."""
    if not int(_checked(cu.cuCtxGetCurrent())):
        _checked(cu.cuCtxSetCurrent(_checked(cu.cuDevicePrimaryCtxRetain(device))))


class Kernel:
    """A kernel loaded on the current device. `resident` is how many of its clusters run at once."""

    def __init__(self, code: bytes, name: str, threads: int, shared_bytes: int, cluster: int) -> None:
        gpu, module = torch.cuda.get_device_properties(), _checked(cu.cuModuleLoadData(code))
        self._function = function = _checked(cu.cuModuleGetFunction(module, name.encode()))
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(cu.cuFuncSetAttribute(function, limit, shared_bytes))
        self._shape = threads, shared_bytes, cluster, gpu.major >= 9
        if cluster > 1:
            self.resident = _checked(cu.cuOccupancyMaxActiveClusters(function, _config(1, 0, *self._shape)))
        else:
            blocks = _checked(cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared_bytes))
            self.resident = blocks * gpu.multi_processor_count

    def launch(self, clusters: int, maps: list[Any], tensors: list[Any], sizes: list[int]) -> None:
        """Start on the current stream. A tensor of None is a null pointer."""
        values = *maps, *(0 if tensor is None else tensor.data_ptr() for tensor in tensors), *sizes
        types = (None,) * len(maps) + (c_void_p,) * len(tensors) + (c_int,) * len(sizes)
        config = _config(clusters, torch.cuda.current_stream().cuda_stream, *self._shape)
        _checked(cu.cuLaunchKernelEx(config, self._function, (values, types), 0))


@lru_cache(maxsize=1024)
def _config(clusters: int, stream: int, threads: int, shared_bytes: int, cluster: int, early: bool) -> Any:
    config, size, start = cu.CUlaunchConfig(), cu.CUlaunchAttribute(), cu.CUlaunchAttribute()
    config.gridDimX, config.gridDimY, config.gridDimZ = clusters * cluster, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, stream
    size.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    size.value.clusterDim.x, size.value.clusterDim.y, size.value.clusterDim.z = cluster, 1, 1
    start.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    start.value.programmaticStreamSerializationAllowed = 1
    config.attrs, config.numAttrs = [start, size], early + (cluster > 1)
    return config


@lru_cache(maxsize=1024)
def tensor_map(address: int, rows: int, columns: int, pitch: int, item_bytes: int, box_rows: int) -> Any:
    """Describe a matrix to the copy engine, which moves boxes 128 bytes wide and clips at edges."""
    sizes = [cu.cuuint64_t(columns), cu.cuuint64_t(rows)], [cu.cuuint64_t(item_bytes * pitch)]
    box = [cu.cuuint32_t(128 // item_bytes), cu.cuuint32_t(box_rows)], [cu.cuuint32_t(1)] * 2
    layout = (
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    kind = getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * item_bytes}")
    return _checked(cu.cuTensorMapEncodeTiled(kind, 2, address, *sizes, *box, *layout))
