"""LoRA layers whose update is zero wherever their base weight is pruned, in training as in the merge."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from maskllm.errors import UserError
from maskllm.model.attributes import holding

# A buffer beside each `lora_A`. It is saved with the adapter, which says that its update must be masked.
MARK = "keeps_zeros"


class MaskedUpdate:
    """Masking only at the merge would throw away half of what the adapter has learned."""

    without_pruned: Callable[[Tensor], Tensor]

    def get_delta_weight(self, adapter: str) -> Tensor:
        return self.without_pruned(super().get_delta_weight(adapter))  # type: ignore[misc]

    def update_layer(self, *args: Any, **kwargs: Any) -> None:
        super().update_layer(*args, **kwargs)  # type: ignore[misc]
        make_sparse(self, "this layer", self.without_pruned)

    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("adapter_names") is not None:
            raise UserError("keep_sparse cannot mix adapters in one batch. Use set_adapter.")
        if self.disable_adapters or self.merged:
            return super().forward(x, *args, **kwargs)  # type: ignore[misc]
        return self.adapted(
            [name for name in self.active_adapters if name in self.lora_A], x, *args, **kwargs
        )


class SparseLora(MaskedUpdate, lora.Linear):  # type: ignore[misc]
    def adapted(self, adapters: list[str], x: Tensor, *_: Any, **__: Any) -> Any:
        result = self.base_layer(x)
        for adapter in adapters:
            # The update is as large as the weight, so the backward pass computes it again.
            dropped = self.lora_dropout[adapter](x)
            result = result + checkpoint(self._update, dropped, adapter, use_reentrant=False).to(result)
        return result

    def _update(self, x: Tensor, adapter: str) -> Tensor:
        delta, bias = self.get_delta_weight(adapter).to(x.dtype), self.lora_B[adapter].bias
        bias = None if bias is None else (bias * self.scaling[adapter]).to(x.dtype)
        return F.linear(x, delta.T if self.fan_in_fan_out else delta, bias)


class ParamWrapper(MaskedUpdate, lora.ParamWrapper):  # type: ignore[misc]
    """For stacked experts, which PEFT adapts as one parameter. It knows such a layer by its class's name."""

    def adapted(self, adapters: list[str], *args: Any, **kwargs: Any) -> Any:
        weight = sum(map(self.get_delta_weight, adapters), self.get_param())
        with holding(self.get_base_layer(), self.parameter_name, weight):
            return self.base_layer(*args, **kwargs)


_SPARSE = {lora.Linear: SparseLora, lora.ParamWrapper: ParamWrapper}


def adapted_attribute(layer: Any) -> str:
    """The name of the base layer's parameter that PEFT's `layer` changes."""
    return str(getattr(layer, "parameter_name", "weight"))


def make_sparse(layer: Any, name: str, without_pruned: Callable[[Tensor], Tensor]) -> None:
    """Change PEFT's `layer` in place, since PEFT and the optimizer already hold it and its parameters."""
    base, kind = layer.get_base_layer(), _SPARSE.get(type(layer), type(layer))
    if kind not in _SPARSE.values() or layer.lora_variant:
        raise UserError(
            f"keep_sparse holds the zeros under plain LoRA, and {name} has another kind of adapter (such as "
            "DoRA) that would fill them. Use a LoraConfig with no variant, or train the weights themselves."
        )
    if not without_pruned(weight := getattr(base, adapted_attribute(layer)).detach()).equal(weight):
        raise UserError(
            f"The adapter's initialisation has filled the zeros of {name}. Load the model again, and leave "
            "init_lora_weights at its default."
        )
    layer.__class__, layer.without_pruned = kind, without_pruned
    for factor in layer.lora_A.values():
        factor.register_buffer(MARK, torch.ones(1, device=weight.device))
