"""Second moments of what a block's layers take as input: all that Wanda and SparseGPT need of the text."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from maskllm.data import Samples
from maskllm.model.layers import Layer, StopForward, decoder_blocks
from maskllm.model.replay import NotAChain, Replay, Workspace, first_batches

Key = tuple[str, int]  # a layer's name, and an expert's number (0 for a plain matrix)
STRIPS = 8
WINDOWS = 16  # for `input_sizes`: a norm needs far less text than a Hessian


class Moments:
    """The sum of x x^T over tokens (the layer's Hessian), or only its diagonal. Always in float32."""

    def __init__(self, width: int, full: bool, device: torch.device) -> None:
        self.sums = torch.zeros((width, width) if full else width, dtype=torch.float32, device=device)

    def add(self, x: Tensor) -> None:
        x = x.reshape(-1, x.shape[-1])
        if self.sums.ndim == 1:
            self.sums += torch.linalg.vector_norm(x.float(), dim=0).square()
            return
        # The product of two 16-bit numbers is exact in float32, so tensor cores lose nothing here.
        tensor_cores = (
            x.is_cuda and x.element_size() == 2 and torch.cuda.get_device_capability(x.device)[0] >= 8
        )
        multiply = partial(torch.mm, out_dtype=torch.float32) if tensor_cores else torch.mm
        x = x if tensor_cores else x.float()
        # The matrix is symmetric: strips that start at the diagonal do little over half of the work.
        height = max(1024 if x.is_cuda else 128, x.shape[1] // STRIPS // 128 * 128)
        for start in range(0, x.shape[1], height):
            self.sums[start : start + height, start:] += multiply(
                x[:, start : start + height].T, x[:, start:]
            )

    def diagonal(self) -> Tensor:
        return self.sums if self.sums.ndim == 1 else self.sums.diagonal()

    def hessian(self) -> Tensor:
        return self.sums.triu().add_(self.sums.triu(1).T)


@torch.no_grad()
def input_sizes(
    model: Any, layers: Sequence[Layer], samples: Samples, device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    """By weight name, norms [in] or [experts, in] on the CPU; none if the blocks cannot be run one by one."""
    workspace, sizes = Workspace.of(layers[0].weight.dtype, device, dtype), dict[str, Tensor]()
    try:
        replay = Replay(model.eval(), first_batches(samples, WINDOWS, 1), workspace)
    except NotAChain:
        return {}
    for index, block in enumerate(decoder_blocks(model)[: layers[-1].block + 1]):
        own = [layer for layer in layers if layer.block == index]
        with workspace.scratch_copy(block):
            sizes |= {name: input_norms(x) for name, x in input_squares(replay, index, own).items()}
            replay.advance(index)
    return sizes


def input_squares(replay: Replay, block: int, layers: list[Layer], batches: int = 0) -> dict[str, Tensor]:
    """By weight name, each input's sum of squares: [in] or [experts, in], on the device."""
    moments, squares = collect(replay, block, layers, False, batches) if layers else {}, {}
    for layer in layers:
        squares[layer.name] = sums = layer.weight.new_zeros(*layer.weight.shape[:-2], layer.inputs).float()
        for expert, row in enumerate(sums.view(-1, layer.inputs)):
            if seen := moments.get((layer.name, expert)):
                row.copy_(seen.sums)
    return squares


def input_norms(squares: Tensor) -> Tensor:
    """On the CPU. For an expert that saw no token, all inputs count the same."""
    return squares.sqrt().where(squares.any(-1, keepdim=True), 1).cpu()


@torch.no_grad()
def collect(
    replay: Replay, block: int, layers: list[Layer], full: bool, batches: int = 0
) -> dict[Key, Moments]:
    """Run the block on the first `batches`, or with 0 on all of them.

    Layers with one input (q, k and v, say) share one `Moments`. A matrix that no token reached has no entry.
    """
    moments: dict[Key, Moments] = {}
    borrowers: set[Key] = set()
    latest: tuple[Tensor, int, Moments] | None = None
    names: dict[nn.Module, dict[str, str]] = {}
    unhooked = [x for x in layers if x.is_stacked and not hasattr(x.module, "is_transposed")]
    for layer in layers:
        if layer not in unhooked:
            names.setdefault(layer.module, {})[layer.attribute] = layer.name
    waiting: set[nn.Module] = set()

    def observe(key: Key, x: Tensor) -> None:
        nonlocal latest
        if key not in moments and latest and latest[0] is x and latest[1] == x._version:
            moments[key] = latest[2]
            borrowers.add(key)
        if key not in borrowers:
            if key not in moments:
                moments[key] = Moments(x.shape[-1], full, x.device)
            moments[key].add(x)
            latest = x, x._version, moments[key]

    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for attribute, expert, x in _inputs(module, [*args, *kwargs.values()]):
            if attribute in names[module]:
                observe((names[module][attribute], expert), x)
        waiting.discard(module)
        if not waiting and not unhooked:
            raise StopForward  # the last projection's own product is of no use here

    with ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        if unhooked:
            hooks.enter_context(_ExpertProducts(unhooked, observe))
        for batch, hidden in enumerate(islice(replay.hidden, batches or None)):
            waiting.update(names)
            with suppress(StopForward):
                replay.run(block, batch, hidden)
    return moments


class _ExpertProducts(TorchFunctionMode):
    """Sees the inputs of stacked experts outside transformers' common interface, such as Llama 4's."""

    def __init__(self, layers: list[Layer], observe: Callable[[Key, Tensor], None]) -> None:
        self.observe = observe
        self.starts = {matrix.data_ptr(): (x.name, i) for x in layers for i, matrix in enumerate(x.weight)}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        products = (torch.bmm, torch.matmul, Tensor.matmul, F.linear)
        if function in products and (found := self.starts.get(args[1].data_ptr())):
            (name, first), (x, weight) = found, args[:2]
            for expert, rows in enumerate(x if weight.ndim == 3 else [x], first):
                self.observe((name, expert), rows)
        return function(*args, **(kwargs or {}))


def _inputs(module: Any, arguments: list[Any]) -> Iterator[tuple[str, int, Tensor]]:
    """The attribute, expert number and input of each matrix product that a module is about to make."""
    if not hasattr(module, "is_transposed"):
        yield "weight", 0, arguments[0]
        return
    # Stacked experts have no module for each matrix to hook, so their first half is computed again here.
    hidden, routed = arguments[:2]  # [tokens, width], [tokens, top k]
    first = "gate_up_proj" if module.has_gate else "up_proj"
    weights = getattr(module, first).mT if module.is_transposed else getattr(module, first)
    for expert in routed.unique().tolist():
        if expert >= len(weights):  # the mark for "no expert"
            continue
        x = hidden[(routed == expert).any(-1)]
        yield first, expert, x
        up = F.linear(
            x, weights[expert], getattr(module, f"{first}_bias")[expert] if module.has_bias else None
        )
        yield "down_proj", expert, module._apply_gate(up) if module.has_gate else module.act_fn(up)
