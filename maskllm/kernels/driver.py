"""The few CUDA driver calls that loading and launching need, through ctypes, which costs least a launch."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_int, c_uint, c_uint64, c_void_p
from functools import cache, lru_cache
from typing import Any

import torch

_MAX_DYNAMIC_SHARED_BYTES = 8  # CUfunction_attribute
_CLUSTER_SIZE, _EARLY_START = 4, 6  # CUlaunchAttributeID
_UINT16, _SWIZZLE_128, _L2_PROMOTION_128 = 1, 3, 2  # of tensor maps


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("value", c_uint * 16))


class _Launch(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"{name} failed: {(text.value or b'unknown error').decode()} ({status})")


def bind_context(device: int) -> None:
    """Give this thread a context: PyTorch does so only at its first runtime call there."""
    context = c_void_p()
    _call("cuCtxGetCurrent", byref(context))
    if not context:
        _call("cuDevicePrimaryCtxRetain", byref(context), device)
        _call("cuCtxSetCurrent", context)


class Kernel:
    """A kernel loaded on the current device."""

    def __init__(self, code: bytes, threads: int, shared_bytes: int, cluster: int) -> None:
        module, self._function = c_void_p(), c_void_p()
        _call("cuModuleLoadData", byref(module), code)
        _call("cuModuleGetFunction", byref(self._function), module, b"sparse_product")
        _call("cuFuncSetAttribute", self._function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
        self._threads, self._shared_bytes, self._cluster = threads, shared_bytes, cluster
        attributes = [_Attribute(_CLUSTER_SIZE, (cluster, 1, 1))] if cluster > 1 else []
        if torch.cuda.get_device_capability()[0] >= 9:
            attributes.append(_Attribute(_EARLY_START, (1,)))
        self._attributes = (_Attribute * len(attributes))(*attributes)
        self.resident_clusters = self._count_resident()

    def launch(self, clusters: int, stream: int, arguments: Sequence[Any]) -> None:
        pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        _call("cuLaunchKernelEx", byref(self._describe(clusters, stream)), self._function, pointers, None)

    def _describe(self, clusters: int, stream: int) -> _Launch:
        grid, block = (clusters * self._cluster, 1, 1), (self._threads, 1, 1)
        return _Launch(grid, block, self._shared_bytes, stream, self._attributes, len(self._attributes))

    def _count_resident(self) -> int:
        count = c_int()
        if self._cluster > 1:
            _call("cuOccupancyMaxActiveClusters", byref(count), self._function, byref(self._describe(1, 0)))
            return count.value
        size = self._threads, ctypes.c_size_t(self._shared_bytes)
        _call("cuOccupancyMaxActiveBlocksPerMultiprocessor", byref(count), self._function, *size)
        return count.value * int(torch.cuda.get_device_properties().multi_processor_count)


@lru_cache(maxsize=1024)
def tensor_map(address: int, rows: int, columns: int, pitch: int, box_rows: int) -> Any:
    """Describe a 16-bit matrix to the copy engine, which moves boxes of 64 columns and clips at edges."""
    room = ctypes.create_string_buffer(128 + 64)
    result = (ctypes.c_char * 128).from_buffer(room, -ctypes.addressof(room) % 64)
    sizes, strides = (c_uint64 * 2)(columns, rows), (c_uint64 * 1)(2 * pitch)
    box, steps = (c_uint * 2)(64, box_rows), (c_uint * 2)(1, 1)
    layout = sizes, strides, box, steps, 0, _SWIZZLE_128, _L2_PROMOTION_128, 0
    _call("cuTensorMapEncodeTiled", result, _UINT16, 2, c_void_p(address), *layout)
    return result
