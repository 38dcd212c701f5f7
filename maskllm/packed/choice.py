"""Which layers of a model a packed export stores in which format. It reads only names and shapes."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from maskllm.config.export import PACKED_FORMATS, FormatOptions
from maskllm.errors import UserError
from maskllm.kernels.sparse_linear.packing import COLUMNS_PER_BYTE
from maskllm.model.layers import Layer, by_reason, select_layers
from maskllm.model.weight_format import DENSE_FORMATS, WeightFormat, weight_format
from maskllm.packed.layer import packable
from maskllm.packed.spec import EXPERT_FAMILIES, fused_set

Fits = Callable[[WeightFormat, Layer], bool]


class LayerFormats(NamedTuple):
    format: WeightFormat
    sparse: list[Layer]
    dense_format: WeightFormat | None
    dense: list[Layer]  # those in `dense_format`
    notices: list[str]

    @property
    def formats(self) -> dict[str, WeightFormat]:
        """By weight name. The others stay as they are."""
        groups = (self.sparse, self.format), (self.dense, self.dense_format)
        return {layer.name: format for layers, format in groups for layer in layers if format}

    @property
    def method(self) -> str:
        """The rounding in words. Reports hold them, so they also tell whether a run judged this rounding."""
        format = self.format
        kind = {16: "unrounded", 8: "in FP8", 4: "in int4"}[format.bits]
        words = f"kept weights{' and activations' * format.rounds_activations} {kind}"
        words += ", experts too" * (format.rounds and any(layer.is_stacked for layer in self.sparse))
        if self.dense_format and self.dense:
            words += f"; dense layers in {self.dense_format.name}"
        return words


def choose(
    model: Any, pruned: Sequence[Layer], options: FormatOptions, fits: Fits = lambda *_: True
) -> LayerFormats:
    """`pruned` are the 2:4 layers. `fits` may look at a layer's weights, and rule a format out."""
    format, dense_format = weight_format(options.format), DENSE_FORMATS.get(options.dense_format)
    reasons = _obstacles(model, pruned, format, fits)
    sparse = [layer for layer in pruned if layer.name not in reasons]
    notices, dense = _notices("Stored dense, with zeros", reasons), []
    if dense_format:
        taken = {layer.name for layer in sparse}
        others = [layer for layer in select_layers(model, None).pruned if layer.name not in taken]
        reasons = _obstacles(model, others, dense_format, fits)
        dense = [layer for layer in others if layer.name not in reasons]
        notices += _notices(f"Not rounded to {dense_format.name}", reasons)
    return LayerFormats(format, sparse, dense_format, dense, notices)


def require_packable_experts(model: Any, pruned: Sequence[Layer], options: FormatOptions) -> None:
    """Pruned experts that run dense lose quality and gain nothing, so the user has to ask for that."""
    if options.format not in PACKED_FORMATS or options.dense_layers == "keep":
        return
    for layer in pruned:
        if layer.is_expert and (reason := _experts_obstacle(model, layer)):
            raise UserError(
                f"The experts of this {model.config.model_type} model cannot be packed: {reason}. Prune it "
                "with --keep-dense experts, or use --format hf. With --dense-layers keep they are stored "
                "with their zeros, and are no faster."
            )


def _obstacles(model: Any, layers: Sequence[Layer], format: WeightFormat, fits: Fits) -> dict[str, str]:
    """By layer name, why it cannot be stored in `format`."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    uses, reasons = Counter(id(parameter) for parameter in parameters.values()), {}
    for layer in layers:
        if layer.is_expert and (reason := _experts_obstacle(model, layer)):
            reasons[layer.name] = reason
        elif not layer.is_expert and not packable(layer.module):
            reasons[layer.name] = f"{type(layer.module).__name__} is not a plain linear layer"
        elif layer.inputs % COLUMNS_PER_BYTE:
            reasons[layer.name] = f"the input width is not a multiple of {COLUMNS_PER_BYTE}"
        elif uses[id(layer.weight)] > 1:
            reasons[layer.name] = "the weight is shared between layers"
        elif not fits(format, layer):
            reasons[layer.name] = f"{format.name} would clip the weights, or round them to nothing"
    packed = {layer.name for layer in layers} - reasons.keys()
    for name in sorted(packed):
        members = fused_set(name)
        if not parameters.keys() & members <= packed:
            leaves = ", ".join(member.removesuffix(".weight").rpartition(".")[2] for member in members)
            reasons[name] = f"engines fuse {leaves}, and not all of them can be packed"
    return reasons


def _experts_obstacle(model: Any, layer: Layer) -> str | None:
    if model.config.model_type not in EXPERT_FAMILIES or not layer.is_stacked:
        return f"only the experts of {', '.join(EXPERT_FAMILIES)} are supported"
    if model.config.hidden_act not in ("silu", "swish"):
        return f"the experts' gate is {model.config.hidden_act}, and only silu is supported"
    return None


def _notices(what: str, reasons: dict[str, str]) -> list[str]:
    groups = by_reason({name.removesuffix(".weight"): reason for name, reason in reasons.items()})
    return [f"{what}, because {reason}: {names}." for reason, names in groups.items()]
