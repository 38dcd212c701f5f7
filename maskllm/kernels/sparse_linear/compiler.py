"""Compiles kernels at run time with NVRTC, which PyTorch's CUDA builds bring, and caches them on disk."""

import hashlib
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from maskllm.io import files


def cache_folder() -> Path:
    return files.cache_folder() / "kernels"


def remember(path: Path, content: bytes) -> None:
    """Write to the cache. A read-only cache only costs time."""
    try:
        with files.atomic_file(path) as temporary:
            temporary.write_bytes(content)
    except OSError as error:
        message = f"Cannot cache kernels in {cache_folder()} ({error.strerror}). Set XDG_CACHE_HOME."
        warnings.warn(message, stacklevel=1)


@cache
def compiler_version() -> tuple[int, int] | None:
    """NVRTC's version, or None where it cannot be loaded."""
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError):
        return None
    return major, minor


def kernel_source(names: list[str], dtype: torch.dtype, **settings: int | str) -> str:
    """The text of some .cu files, after a macro for each setting."""
    settings["half"] = dtype == torch.float16
    lines = [f"#define {name.upper()} {v if isinstance(v, str) else int(v)}" for name, v in settings.items()]
    return "\n".join(lines + [Path(__file__).with_name(name).read_text() for name in ["common.cuh", *names]])


def architecture(device: int) -> str:
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


def compile_kernel(source: str, architecture: str) -> bytes:
    """Return machine code for an architecture such as sm_80."""
    key = hashlib.sha256(f"{compiler_version()} {architecture} {source}".encode()).hexdigest()[:32]
    path = cache_folder() / f"{key}.cubin"
    with suppress(OSError):
        digest, _, code = path.read_bytes().partition(b"\n")
        if digest == _digest(code):  # the driver trusts the lengths in a file, so a cut one could crash it
            return code
    code = _compile(source, architecture)
    remember(path, _digest(code) + b"\n" + code)
    return code


def _digest(code: bytes) -> bytes:
    return hashlib.sha256(code).hexdigest().encode()


def _compile(source: str, architecture: str) -> bytes:
    from cuda.bindings import nvrtc

    def fetch(get_size: Any, get: Any) -> bytes:
        content = bytes(get_size(program)[1])
        get(program, content)
        return content

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"sparse_product.cu", 0, [], [])
    try:
        options = [f"--gpu-architecture={architecture}".encode(), b"--std=c++17", b"-default-device"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
            raise RuntimeError(f"NVRTC could not compile a kernel for {architecture}:\n{log}")
        return fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
