"""`sparse_linear`: the product of activations and a packed 2:4 weight."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from maskllm.kernels.sparse_linear import tuning
from maskllm.kernels.sparse_linear.activations import rounded_activations
from maskllm.kernels.sparse_linear.compiler import compiler_version
from maskllm.kernels.sparse_linear.packing import PackedWeight, stored_values, unpack
from maskllm.kernels.sparse_linear.tiles import from_tiles, to_tiles
from maskllm.kernels.sparse_linear.variants import Operands, launch, new_result
from maskllm.model.weight_format import PACKED, WEIGHT_FORMATS, WeightFormat, fp8_activations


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


def kernel_name(device: torch.device | str, dtype: torch.dtype, format: WeightFormat = PACKED) -> str:
    """Say what multiplies a packed layer on this device, and why."""
    if reason := why_plain(device, dtype):
        return f"plain PyTorch on unpacked weights, no faster than dense ({reason})"
    hopper = tuning.describe_gpu(device).hopper
    path = "sparse wgmma" if hopper else "mma.sp"
    if format.rounds_activations:
        path += ", FP8 activations" if hopper else ", 16-bit activations: FP8 ones need Hopper"
    return f"2:4 tensor cores ({path}) on {torch.cuda.get_device_name(device)}"


def arrange(weight: PackedWeight) -> PackedWeight:
    """Turn a stored weight into the form that is fastest on its device: tiles, or else the dense matrix."""
    device = weight.values.device
    if why_plain(device, weight.dtype):
        return weight._replace(values=unpack(weight), layout="unpacked")
    tiled = to_tiles(weight, weight.format.rounds_activations and tuning.describe_gpu(device).hopper)
    # Kernels fetch weights without waiting for the kernel before them.
    torch.cuda.current_stream(device).synchronize()
    return tiled


def stored(weight: PackedWeight) -> PackedWeight:
    """Undo `arrange`, bit for bit."""
    if weight.layout == "unpacked":
        return weight._replace(values=stored_values(weight.values, weight), layout="stored")
    return weight if weight.layout == "stored" else from_tiles(weight)


def reference_linear(x: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    """What the kernels compute, in plain PyTorch."""
    if weight.layout != "tiles":
        x = weight.format.round_inputs(x)
    return F.linear(x, weight.values if weight.layout == "unpacked" else unpack(stored(weight)), bias)


def sparse_linear(x: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    """Return `x @ W.T + bias` for a weight from `pack` or, much faster, from `arrange`."""
    if x.shape[-1] != weight.columns:
        raise ValueError(f"A {weight.rows} x {weight.columns} weight cannot take {x.shape[-1]} inputs.")
    usual = x.is_cuda and x.device == weight.values.device and x.dtype == weight.dtype
    usual &= bias is None or (bias.dtype, bias.device, bias.shape) == (x.dtype, x.device, (weight.rows,))
    if weight.layout in ("stored", "unpacked") or not usual:  # PyTorch's rules then cast, broadcast or refuse
        return reference_linear(x, weight, bias)
    needs_gradient = x.requires_grad or (bias is not None and bias.requires_grad)
    differentiable, x_scale = needs_gradient and torch.is_grad_enabled(), None
    if not differentiable and not torch.compiler.is_compiling():
        return _product(x, None, weight, bias)  # spares the dispatcher's time
    if weight.layout == "fp8 tiles" and not differentiable:
        x, x_scale = fp8_activations(x)  # the compiler fuses this into the norm or gate that makes x
    description = weight.format.name, weight.rows, weight.columns, weight.layout
    return cast(Tensor, _operator(x, x_scale, bias, weight.values, weight.meta, weight.scale, *description))


def warm_up(weight: PackedWeight) -> None:
    """Compile and tune for every row count now, so that no later call has to."""
    if weight.layout not in ("stored", "unpacked"):
        x = weight.values.new_empty(0, weight.columns)
        with torch.cuda.device(x.device):
            tuning.choose_all(Operands(x, new_result(x, weight), weight))


def aligned(x: Tensor) -> Tensor:
    """The matrix, or a copy of it, with rows that are contiguous and start on 16 bytes."""
    inputs, unit = x.shape[1], 16 // x.itemsize
    if x.stride(1) != 1 or x.stride(0) % unit or x.stride(0) < inputs or x.data_ptr() % 16:
        return x.new_empty(len(x), inputs + -inputs % unit)[:, :inputs].copy_(x)
    return x


def _product(x: Tensor, x_scale: Tensor | None, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    rows = aligned(x.reshape(-1, x.shape[-1]))
    y = new_result(rows, weight)
    if len(rows):
        bias, x_scale = (None if vector is None else vector.contiguous() for vector in (bias, x_scale))
        with torch.cuda.device(x.get_device()):
            if weight.layout == "fp8 tiles" and x_scale is None:
                rows, x_scale = rounded_activations(rows)
            operands = Operands(rows, y, weight, bias, x_scale)
            launch(tuning.choose(operands, len(rows)), operands)
    return y.contiguous().view(*x.shape[:-1], weight.rows)


def from_parts(*parts: Any) -> PackedWeight:
    """A weight from the flat arguments that an operator takes, where the format goes by its name."""
    return PackedWeight._make(parts)._replace(format=WEIGHT_FORMATS[parts[3]])


@torch.library.custom_op("maskllm::sparse_linear", mutates_args=())
def _operator(
    x: Tensor,
    x_scale: Tensor | None,
    bias: Tensor | None,
    values: Tensor,
    meta: Tensor,
    scale: Tensor | None,
    format: str,
    rows: int,
    columns: int,
    layout: str,
) -> Tensor:
    return _product(x, x_scale, from_parts(values, meta, scale, format, rows, columns, layout), bias)


@_operator.register_fake
def _shape(x: Tensor, x_scale: Tensor | None, bias: Tensor | None, *parts: Any) -> Tensor:
    weight = from_parts(*parts)
    return x.new_empty(*x.shape[:-1], weight.rows, dtype=weight.dtype)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[3:6])
    ctx.description = inputs[6:]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The weight is frozen, and its transpose is not 2:4, so this is a dense product."""
    weight = from_parts(*ctx.saved_tensors, *ctx.description)
    bias = gradient.reshape(-1, weight.rows).sum(0) if ctx.needs_input_grad[2] else None
    return gradient @ unpack(from_tiles(weight)), None, bias, *[None] * 7


_operator.register_autograd(_backward, setup_context=_keep)
