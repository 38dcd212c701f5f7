"""Compiles kernels at run time with NVRTC, which PyTorch's CUDA builds bring, and caches them on disk."""

import hashlib
import logging
import os
from functools import cache
from pathlib import Path
from typing import Any

from maskllm.files import atomic_file

logger = logging.getLogger(__name__)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "maskllm" / "kernels"


def remember(path: Path, content: bytes) -> None:
    """Write to the cache. A read-only cache only costs time."""
    try:
        with atomic_file(path) as temporary:
            temporary.write_bytes(content)
    except OSError as error:
        _warn_unwritable(error.strerror)


@cache
def _warn_unwritable(reason: str) -> None:
    logger.warning(
        "Cannot cache kernels in %s (%s). Set XDG_CACHE_HOME to keep them.", cache_folder(), reason
    )


@cache
def compiler_version() -> tuple[int, int] | None:
    """NVRTC's version, or None where it cannot be loaded."""
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError):
        return None
    return major, minor


def compile_kernel(source: str, architecture: str) -> bytes:
    """Return machine code for an architecture such as sm_80."""
    key = hashlib.sha256(f"{compiler_version()} {architecture} {source}".encode()).hexdigest()[:32]
    path = cache_folder() / f"{key}.cubin"
    try:
        digest, _, code = path.read_bytes().partition(b"\n")
        if digest == _digest(
            code
        ):  # the driver trusts the lengths inside a file, so a cut one could crash it
            return code
    except OSError:
        pass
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
