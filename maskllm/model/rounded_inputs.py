"""Making a plain layer, or a block's experts, round their inputs as a packed one does."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

from torch import Tensor, nn

from maskllm.model.weight_format import round_activations


def round_inputs(module: nn.Module, rounding: Callable[[Tensor], Tensor] = round_activations) -> ExitStack:
    """It takes effect at once, and lasts until the result is closed."""
    plain: Any = type(module)
    undo = ExitStack()
    undo.callback(setattr, module, "__class__", plain)
    module.__class__ = _rounding_class(plain, rounding)
    return undo


@cache
def _rounding_class(plain: Any, rounding: Callable[[Tensor], Tensor]) -> type[nn.Module]:
    """A subclass, since torch.compile overlooks a new hook, and compiles a wrapper anew for each block."""
    from transformers.integrations.moe import grouped_mm_experts_forward  # transformers is slow to import

    has_experts = hasattr(plain, "_apply_gate")

    def forward(self: Any, inputs: Tensor, *routing: Any, **more: Any) -> Any:
        # A family's own loop over its experts does not call `_apply_gate`.
        loops = has_experts and self.config._experts_implementation in (None, "eager")
        return (grouped_mm_experts_forward if loops else plain.forward)(
            self, rounding(inputs), *routing, **more
        )

    def apply_gate(self: Any, both: Tensor) -> Tensor:
        return rounding(plain._apply_gate(self, both))

    methods = {"forward": forward, "_apply_gate": apply_gate} if has_experts else {"forward": forward}
    return type(plain.__name__, (plain,), methods)
