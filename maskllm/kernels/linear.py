"""`sparse_linear`: the product of activations and a packed 2:4 weight."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskllm.kernels import tuning
from maskllm.kernels.compiler import compiler_version
from maskllm.kernels.fp8 import to_fp8
from maskllm.kernels.packing import COLUMNS_PER_BYTE, kept_values, unpack
from maskllm.kernels.tiles import TILE, from_tiles, to_tiles
from maskllm.kernels.variants import Operands, ceil_div, launch, new_result


def why_plain(device: torch.device | str, dtype: torch.dtype) -> str | None:
    """The reason that no 2:4 kernel runs here, or None if one does."""
    if torch.device(device).type != "cuda" or torch.version.hip:
        return "2:4 kernels need an NVIDIA GPU"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "2:4 kernels need an Ampere or later GPU"
    if dtype not in (torch.bfloat16, torch.float16):
        return "2:4 kernels need bfloat16 or float16"
    if (compiler_version() or (0, 0)) < (12, 5):
        return "2:4 kernels need the cuda-bindings package and NVRTC 12.5 or later"
    return None


def kernel_name(device: torch.device | str, dtype: torch.dtype) -> str:
    """Say what multiplies a packed layer on this device, and why."""
    if reason := why_plain(device, dtype):
        return f"plain PyTorch on unpacked weights, no faster than dense ({reason})"
    instruction = "sparse wgmma" if torch.cuda.get_device_capability(device) == (9, 0) else "mma.sp"
    return f"2:4 tensor cores ({instruction}) on {torch.cuda.get_device_name(device)}"


def arrange(values: Tensor, meta: Tensor, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Turn a stored pair into the form that is fastest on its device: tiles, or else the dense matrix."""
    if why_plain(values.device, compute_dtype(values, scale)):
        return unpack(values, meta, scale), meta
    tiled = to_tiles(values, meta)
    # Kernels fetch weights without waiting for the kernel before them.
    torch.cuda.current_stream(values.device).synchronize()
    return tiled


def stored(
    values: Tensor, meta: Tensor, rows: int, columns: int, scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Undo `arrange`, bit for bit."""
    if values.dim() > 2:
        return from_tiles(values, meta, rows, columns)
    if values.shape[1] == columns:
        values = kept_values(values, meta)
        return (values if scale is None else to_fp8(values, scale)), meta
    return values, meta


def compute_dtype(values: Tensor, scale: Tensor | None) -> torch.dtype:
    return values.dtype if scale is None else scale.dtype


def sparse_linear(
    x: Tensor,
    values: Tensor,
    meta: Tensor,
    bias: Tensor | None = None,
    out_features: int | None = None,
    scale: Tensor | None = None,
) -> Tensor:
    """Return `x @ W.T + bias` for a pair from `pack` or, much faster, from `arrange`.

    Tiles are padded, so a pair from `arrange` needs `out_features`. Values in fp8 need their `scale`.
    """
    if values.dim() == 2:
        unpacked = values.shape[1] == COLUMNS_PER_BYTE * meta.shape[1]
        return F.linear(x, values if unpacked else unpack(values, meta, scale), bias)
    if out_features is None:
        raise ValueError("sparse_linear needs out_features with a weight from arrange().")
    differentiable = x.requires_grad or (bias is not None and bias.requires_grad)
    if torch.compiler.is_compiling() or (differentiable and torch.is_grad_enabled()):
        return _operator(x, values, meta, bias, out_features, scale)  # type: ignore[no-any-return]
    return _product(x, values, meta, bias, out_features, scale)  # spares the dispatcher's time


def warm_up(values: Tensor, meta: Tensor, rows: int, columns: int, scale: Tensor | None = None) -> None:
    """Compile and tune for every row count now, so that no later call has to."""
    if values.dim() > 2:
        x = values.new_empty(0, columns, dtype=compute_dtype(values, scale))
        with torch.cuda.device(values.device):
            tuning.choose_all(Operands(x, new_result(x, rows), values, meta, scale, None))


def _product(
    x: Tensor, values: Tensor, meta: Tensor, bias: Tensor | None, out_features: int, scale: Tensor | None
) -> Tensor:
    inputs = x.shape[-1]
    if (ceil_div(out_features, TILE), ceil_div(inputs, TILE)) != values.shape[:2] or inputs % 8:
        raise ValueError(f"A {out_features} x {inputs} weight does not have {tuple(values.shape[:2])} tiles.")
    usual = (
        x.is_cuda
        and x.device == values.device
        and values.dtype == (x.dtype if scale is None else torch.uint8)
    )
    for vector in bias, scale:
        usual &= vector is None or (vector.dtype, vector.device, vector.shape) == (
            x.dtype,
            x.device,
            (out_features,),
        )
    if not usual:  # PyTorch's own rules then cast, broadcast or refuse
        return F.linear(x, unpack(*from_tiles(values, meta, out_features, inputs), scale), bias)
    rows = x.reshape(-1, inputs)
    if rows.stride(1) != 1 or rows.stride(0) % 8 or rows.stride(0) < inputs or rows.data_ptr() % 16:
        rows = rows.clone(memory_format=torch.contiguous_format)
    vectors = (None if vector is None else vector.contiguous() for vector in (scale, bias))
    operands = Operands(rows, new_result(rows, out_features), values, meta, *vectors)
    if rows.shape[0]:
        with torch.cuda.device(x.get_device()):
            launch(tuning.choose(operands), operands)
    return operands.y.contiguous().view(*x.shape[:-1], out_features)


_operator = torch.library.custom_op("maskllm::sparse_linear", _product, mutates_args=())


@_operator.register_fake
def _shape(
    x: Tensor, values: Tensor, meta: Tensor, bias: Tensor | None, out_features: int, scale: Tensor | None
) -> Tensor:
    return x.new_empty(*x.shape[:-1], out_features)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, values, meta, _, out_features, scale = inputs
    ctx.save_for_backward(values, meta, scale)
    ctx.shape = out_features, x.shape[-1]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The weight is frozen, and its transpose is not 2:4, so this is a dense product."""
    values, meta, scale = ctx.saved_tensors
    bias = gradient.reshape(-1, ctx.shape[0]).sum(0) if ctx.needs_input_grad[3] else None
    return gradient @ unpack(*from_tiles(values, meta, *ctx.shape), scale), None, None, bias, None, None


_operator.register_autograd(_backward, setup_context=_keep)
