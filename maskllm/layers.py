"""Finding the weights to prune in any Hugging Face decoder, with no code for each family.

Only shapes and names are read, so everything here works on a model on the meta device too.
"""

import difflib
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from maskllm.errors import UserError
from maskllm.layer_names import expand_lists, matches
from maskllm.patterns import Pattern

ROUTER = re.compile(r"(^|\.)(gate|wg|shared_expert_gate|\w*router\w*)\.")


@dataclass(frozen=True)
class Layer:
    """One weight: a matrix, or the stacked matrices of a block's experts."""

    name: str  # the parameter's name in the model
    module: nn.Module
    attribute: str
    transposed: bool  # stored as [in, out], like GPT-2's Conv1D
    block: int

    @property
    def weight(self) -> nn.Parameter:
        weight: nn.Parameter = getattr(self.module, self.attribute)
        return weight

    @property
    def inputs(self) -> int:
        return self.weight.shape[-2 if self.transposed else -1]

    def inputs_last(self, tensor: Tensor) -> Tensor:
        """View a tensor of the parameter's shape as [..., out, in]. It is its own inverse."""
        return tensor.mT if self.transposed else tensor


@dataclass(frozen=True)
class Selection:
    pruned: list[Layer]
    dense: dict[str, str]  # parameter name -> why it stays dense

    def only(self, names: Collection[str], reason: str) -> "Selection":
        """Leave the layers that are not among `names` dense too."""
        others = {layer.name: reason for layer in self.pruned if layer.name not in names}
        return Selection([layer for layer in self.pruned if layer.name in names], self.dense | others)

    def notes(self) -> list[str]:
        """One sentence for each reason to stay dense, naming the layers."""
        names = defaultdict(list)
        for name, reason in self.dense.items():
            names[reason].append(name)
        return [f"Left dense ({reason}): {abbreviate(group)}." for reason, group in names.items()]


def decoder_blocks(model: nn.Module) -> list[nn.Module]:
    """The repeated blocks: the decoder's module list that holds the most weights."""
    get_decoder = getattr(model, "get_decoder", None)  # steps past a vision tower
    decoder = get_decoder() if get_decoder else model
    lists = [module for module in decoder.modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda blocks: sum(p.numel() for p in blocks.parameters()), default=[]))


def prunable_layers(model: nn.Module) -> list[Layer]:
    """The blocks' projections, each tensor once. Embeddings, the head and routers are not among them."""
    return [layer for layer in _block_weights(model) if _has_known_layout(layer)]


def select_layers(
    model: nn.Module, pattern: Pattern | None, keep_dense: Sequence[str] = (), only: Sequence[str] = ()
) -> Selection:
    """Split the layers into pruned and dense. `keep_dense` and `only` hold names, patterns or list files."""
    layers = list(_block_weights(model))
    if not layers:
        raise UserError(
            f"{type(model).__name__} has nothing to prune: no linear layer was found in a list of decoder "
            "blocks. Use an unquantized transformer language model."
        )
    keep_dense, only = expand_lists(keep_dense), expand_lists(only)
    everything = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    _require_matches("--keep-dense", keep_dense, everything, layers)
    _require_matches("--prune-only", only, [layer.name for layer in layers], layers)

    pruned, dense = [], {}
    for layer in layers:
        if any(matches(entry, layer.name) for entry in keep_dense):
            dense[layer.name] = "--keep-dense"
        elif only and not any(matches(entry, layer.name) for entry in only):
            dense[layer.name] = "not in --prune-only"
        elif not _has_known_layout(layer):
            dense[layer.name] = "experts stored in a layout that is not supported"
        elif pattern and layer.inputs % pattern.group:
            dense[layer.name] = f"{layer.inputs} inputs are no multiple of {pattern.group}"
        else:
            pruned.append(layer)
    if not pruned:
        reasons = "; ".join(dict.fromkeys(dense.values()))
        raise UserError(f"No layer is left to prune ({reasons}). Keep fewer dense, or use another pattern.")
    return Selection(pruned, dense)


def abbreviate(names: Sequence[str]) -> str:
    """List layer names briefly: those that differ only in their block become `layers.{0-3,7}.mlp`."""
    blocks: dict[tuple[str, str], list[int]] = defaultdict(list)
    for name in names:
        if found := re.fullmatch(r"(.*?\.)([0-9]+)(\..*)", name):
            blocks[found[1], found[3]].append(int(found[2]))
        else:
            blocks[name, ""] = []
    return ", ".join(f"{head}{_ranges(numbers)}{tail}" for (head, tail), numbers in blocks.items())


def _ranges(numbers: list[int]) -> str:
    starts = [n for n in sorted(numbers) if n - 1 not in numbers]
    ends = [n for n in sorted(numbers) if n + 1 not in numbers]
    text = ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
    return f"{{{text}}}" if len(numbers) > 1 else text


def _block_weights(model: nn.Module) -> Iterator[Layer]:
    from transformers.pytorch_utils import Conv1D  # transformers is slow to import

    blocks = decoder_blocks(model)
    inside = {module for block in blocks for module in block.modules()}
    # A tensor that the embedding or the head uses too stays dense.
    seen = {id(p) for module in model.modules() if module not in inside for p in module.parameters(False)}
    names = {id(p): name for name, p in model.named_parameters()}
    for index, block in enumerate(blocks):
        has_experts = any(
            "expert" in f"{path} {type(m).__name__}".lower() for path, m in block.named_modules()
        )
        for path, module in block.named_modules():
            if has_experts and ROUTER.search(f"{path}."):
                continue
            for attribute, weight in module.named_parameters(recurse=False):
                matrix = isinstance(module, nn.Linear | Conv1D) and attribute == "weight" and weight.ndim == 2
                stacked = "Expert" in type(module).__name__ and weight.ndim == 3
                if (matrix or stacked) and weight.is_floating_point() and id(weight) not in seen:
                    seen.add(id(weight))
                    transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
                    yield Layer(names[id(weight)], module, attribute, transposed, index)


def _has_known_layout(layer: Layer) -> bool:
    # Only experts behind transformers' common interface say which of their axes is the input.
    return layer.weight.ndim == 2 or hasattr(layer.module, "is_transposed")


def _require_matches(flag: str, entries: Sequence[str], names: list[str], layers: list[Layer]) -> None:
    for entry in entries:
        if any(matches(entry, name) for name in names):
            continue
        known = {layer.name.removesuffix(".weight") for layer in layers}
        known |= {name.rpartition(".")[2] for name in known}
        nearest = difflib.get_close_matches(entry, sorted(known), n=1) or [layers[0].name]
        raise UserError(
            f"{flag} {entry!r} matches no layer that can be pruned (embeddings, the output head and routers "
            f"always stay dense). Give a name or a part of one between dots, such as {nearest[0]}."
        )
