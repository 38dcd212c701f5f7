"""`sparse_experts`: the weighted sum of each token's chosen experts."""

from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor

from maskllm.kernels.sparse_linear import driver, tuning
from maskllm.kernels.sparse_linear.activations import gathered_activations, rounded_activations
from maskllm.kernels.sparse_linear.linear import aligned, from_parts
from maskllm.kernels.sparse_linear.routing import MOST_PAIRS, route, weighted_sum
from maskllm.kernels.sparse_linear.stacks import PackedExperts, reference_experts
from maskllm.kernels.sparse_linear.variants import Operands, launch


def sparse_experts(
    x: Tensor, stack: PackedExperts, topk_ids: Tensor, topk_weights: Tensor, expert_map: Tensor | None = None
) -> Tensor:
    """Send each token of x, [tokens, hidden], through its experts, and add up their weighted outputs.

    `topk_ids` and `topk_weights` are [tokens, k]. `expert_map` gives each id's place in `stack`, or -1 if
    another rank holds it. An id that names none of these experts, such as -1 for padding, adds nothing.
    """
    routed = topk_ids.shape == topk_weights.shape and topk_ids.shape[:-1] == x.shape[:1]
    if x.shape[1:] != (stack.hidden,) or not routed:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (x, topk_ids, topk_weights))
        raise ValueError(f"Experts need [tokens, {stack.hidden}], [tokens, k] and [tokens, k], not {shapes}.")
    differentiable = (x.requires_grad or topk_weights.requires_grad) and torch.is_grad_enabled()
    if not differentiable and not torch.compiler.is_compiling():
        return _forward(x, stack, topk_ids, topk_weights, expert_map)  # spares the dispatcher's time
    first, second = stack.gate_up, stack.down
    sizes = [first.rows, first.columns, second.rows, second.columns, stack.experts]
    description = first.format.name, first.layout, sizes
    return cast(
        Tensor, _operator(x, topk_ids, topk_weights, expert_map, *first[:3], *second[:3], *description)
    )


def warm_up_experts(stack: PackedExperts) -> None:
    """Compile and tune for every token count now, so that no later call has to."""
    if stack.tiled:
        x = stack.down.values.new_zeros(1, stack.hidden, dtype=stack.down.dtype)
        with torch.cuda.device(x.device):
            for operands in _products(x, stack, x[:, :1].int(), x[:, :1], None, torch.empty_like(x)):
                tuning.choose_all(operands)


def _forward(
    x: Tensor, stack: PackedExperts, ids: Tensor, weights: Tensor, expert_map: Tensor | None
) -> Tensor:
    usual = x.is_cuda and x.dtype == stack.down.dtype and ids.numel() > 0
    if not (stack.tiled and usual and x.device == stack.down.values.device == ids.device == weights.device):
        return reference_experts(x, stack, ids, weights, expert_map)  # PyTorch's rules then cast or refuse
    total, step = x.new_empty(x.shape), MOST_PAIRS // ids.shape[1]
    known = stack.experts if expert_map is None else len(expert_map)
    with torch.cuda.device(x.get_device()):
        for part in (slice(first, first + step) for first in range(0, len(x), step)):
            for operands in _products(x[part], stack, ids[part], weights[part], expert_map, total[part]):
                launch(tuning.choose(operands, ids[part].numel() * stack.experts // known), operands)
    return total


def _products(
    x: Tensor, stack: PackedExperts, ids: Tensor, weights: Tensor, expert_map: Tensor | None, total: Tensor
) -> Iterator[Operands]:
    """Run the kernels before, between and after the two products, and leave those to the caller."""
    driver.bind_context(x.get_device())
    x, weights, fp8 = aligned(x), weights.float().contiguous(), stack.down.layout == "fp8 tiles"
    rows, runs = route(ids, stack.experts, expert_map)
    x, scale = gathered_activations(x, rows, fp8)
    hidden = total.new_empty(len(x), stack.width)
    yield Operands(x, hidden, stack.gate_up, None, scale, runs, stack.experts, gated=True)
    x, scale = rounded_activations(hidden) if fp8 else (hidden, None)
    y = total.new_empty(len(x), stack.hidden)
    yield Operands(x, y, stack.down, None, scale, runs, stack.experts)
    weighted_sum(y, rows, weights, total)


def _stack(*parts: Any) -> PackedExperts:
    format, layout, sizes = parts[6:]
    gate_up, down = (
        from_parts(*parts[3 * i : 3 * i + 3], format, *sizes[2 * i : 2 * i + 2], layout) for i in (0, 1)
    )
    return PackedExperts(gate_up, down, sizes[4])


_ARGUMENTS = (
    "Tensor x, Tensor ids, Tensor weights, Tensor? expert_map, "
    "Tensor gate_up_values, Tensor gate_up_meta, Tensor? gate_up_scale, "
    "Tensor down_values, Tensor down_meta, Tensor? down_scale, str format, str layout, int[] sizes"
)


@torch.library.custom_op("maskllm::sparse_experts", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor")
def _operator(x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None, *parts: Any) -> Tensor:
    return _forward(x, _stack(*parts), ids, weights, expert_map).contiguous()


@torch.library.custom_op(
    "maskllm::sparse_experts_backward",
    mutates_args=(),
    schema=f"(Tensor gradient, {_ARGUMENTS}) -> (Tensor, Tensor)",
)
def _gradients(
    gradient: Tensor, x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None, *parts: Any
) -> Any:
    """The weights are frozen. Running the reference again keeps only one layer unpacked at a time."""
    stack = _stack(*parts)
    pull = torch.func.vjp(lambda x, w: reference_experts(x, stack, ids, w, expert_map), x, weights)[1]
    return tuple(part.clone(memory_format=torch.contiguous_format) for part in pull(gradient))


_operator.register_fake(lambda x, *_: x.new_empty(x.shape))
_gradients.register_fake(
    lambda _, x, ids, weights, *rest: (x.new_empty(x.shape), weights.new_empty(weights.shape))
)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:10])
    ctx.description = inputs[10:]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x_gradient, weights_gradient = _gradients(gradient, *ctx.saved_tensors, *ctx.description)
    return x_gradient, None, weights_gradient, *[None] * 10


_operator.register_autograd(_backward, setup_context=_keep)
