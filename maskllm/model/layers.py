"""Finding the weights to prune in any Hugging Face decoder, with no code for each family.

Only shapes and names are read, so everything here works on a model on the meta device too.
"""

import difflib
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor, nn

from maskllm.errors import UserError
from maskllm.model.layer_names import expand_lists, matches
from maskllm.model.patterns import Pattern

ROUTER = re.compile(r"(^|\.)(gate|wg|shared_expert_gate|\w*router\w*)\.")
FOR_IMAGES = re.compile(r"\.(vision|visual|cross_?att)|CrossAttention")  # in a name, or a block's class
_WRAPPERS = ("model", "language_model", "text_model", "draft_model")


class StopForward(Exception):
    """Raised from a hook to end a forward pass early, once everything needed has been recorded."""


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

    @property
    def is_stacked(self) -> bool:
        return self.weight.ndim == 3

    @property
    def is_expert(self) -> bool:
        """Some models keep each expert in a module of its own."""
        return self.is_stacked or "experts" in self.name.split(".")

    def inputs_last(self, tensor: Tensor) -> Tensor:
        """View a tensor of the parameter's shape as [..., out, in]. It is its own inverse."""
        return tensor.mT if self.transposed else tensor

    def matrices(self, tensor: Tensor) -> Tensor:
        """View a tensor of the parameter's shape as [experts, out, in]. A plain matrix is one expert."""
        return self.inputs_last(tensor if tensor.ndim == 3 else tensor[None])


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
        return [f"Left dense ({reason}): {names}." for reason, names in by_reason(self.dense).items()]


def text_decoder(model: Any) -> Any:
    """The part that turns tokens into last hidden states: the innermost model around the token embeddings."""
    embedding = _embedding(model)
    around = [
        x for x in model.modules() if _is_model(x) and embedding in x.modules() and _stacks(x, embedding)
    ]
    return around[-1] if around else model


def decoder_blocks(model: nn.Module) -> list[nn.Module]:
    """The repeated blocks: the text decoder's module list that holds the most weights."""
    stacks = _stacks(text_decoder(model), _embedding(model))
    return list(max(stacks, key=lambda blocks: sum(p.numel() for p in blocks.parameters()), default=[]))


def experts_in(part: nn.Module) -> list[Any]:
    """The stacked experts that have transformers' common interface."""
    return [module for module in part.modules() if hasattr(module, "is_transposed")]


def bare_name(name: str) -> str:
    """A name without the levels that differ between a text model and what wraps it, here or in vLLM."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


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

    pruned, dense, blocks = [], {}, decoder_blocks(model)
    for layer in layers:
        if any(matches(entry, layer.name) for entry in keep_dense):
            dense[layer.name] = "--keep-dense"
        elif only and not any(matches(entry, layer.name) for entry in only):
            dense[layer.name] = "not in --prune-only"
        elif FOR_IMAGES.search(f"{layer.name} {type(blocks[layer.block]).__name__}"):
            dense[layer.name] = "only images pass through it"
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


def by_reason(reasons: dict[str, str]) -> dict[str, str]:
    """From each layer's reason to each reason's layers, abbreviated."""
    return {
        why: abbreviate([x for x in reasons if reasons[x] == why]) for why in dict.fromkeys(reasons.values())
    }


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


def _is_model(module: nn.Module) -> bool:
    return hasattr(module, "get_input_embeddings")


def _embedding(model: Any) -> nn.Module | None:
    try:
        return cast(nn.Module, model.get_input_embeddings())
    except (AttributeError, NotImplementedError):
        return None


def _stacks(module: nn.Module, embedding: nn.Module | None) -> list[nn.ModuleList]:
    """The outermost module lists, except those of a vision or audio model inside `module`."""
    if isinstance(module, nn.ModuleList):
        return [module]
    config = getattr(module, "config", None)

    def is_own(child: Any) -> bool:
        same_model = not _is_model(child) or config is None or child.config is config
        return same_model or embedding in child.modules()

    return [stack for child in filter(is_own, module.children()) for stack in _stacks(child, embedding)]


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
                stacked = "Expert" in type(module).__name__ and weight.ndim > 1 and "bias" not in attribute
                if (matrix or stacked) and weight.is_floating_point() and id(weight) not in seen:
                    seen.add(id(weight))
                    transposed = isinstance(module, Conv1D) or (stacked and bool(_is_transposed(module)))
                    yield Layer(names[id(weight)], module, attribute, transposed, index)


def _has_known_layout(layer: Layer) -> bool:
    if layer.weight.ndim == 2:
        return layer.attribute == "weight"  # and not all experts' matrices joined into one
    return _is_transposed(layer.module) is not None


def _is_transposed(experts: Any) -> bool | None:
    """Whether stacked experts are stored as [expert, in, out]. None if they do not show it."""
    if hasattr(experts, "is_transposed"):  # transformers' common interface for experts
        return bool(experts.is_transposed)
    shapes = [p.shape[1:] for p in experts.parameters(recurse=False) if p.ndim == 3]
    # A gated MLP's first matrix has two outputs for each input of its second.
    if len(shapes) == 2 and shapes[0] == (shapes[1][1], 2 * shapes[1][0]):
        return True
    return False if len(shapes) == 2 and shapes[0] == (2 * shapes[1][1], shapes[1][0]) else None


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
