"""A LoRA layer whose update is zero wherever its base weight is pruned, in training as in the merge."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from maskllm.errors import UserError


class SparseLora(lora.Linear):  # type: ignore[misc]
    """Masking only at the merge would throw away half of what the adapter has learned."""

    without_pruned: Callable[[Tensor], Tensor]

    def get_delta_weight(self, adapter: str) -> Tensor:
        return self.without_pruned(super().get_delta_weight(adapter))

    def update_layer(self, *args: Any, **kwargs: Any) -> None:
        super().update_layer(*args, **kwargs)
        _require_plain_lora(self, "this layer", self.without_pruned)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("adapter_names") is not None:
            raise UserError("keep_sparse cannot mix adapters in one batch. Use set_adapter.")
        if self.disable_adapters or self.merged:
            return super().forward(x, *args, **kwargs)
        result = self.base_layer(x)
        for adapter in self.active_adapters:
            if adapter in self.lora_A:
                # The update is as large as the weight, so the backward pass computes it again.
                dropped = self.lora_dropout[adapter](x)
                result = result + checkpoint(self._update, dropped, adapter, use_reentrant=False).to(result)
        return result

    def _update(self, x: Tensor, adapter: str) -> Tensor:
        delta, bias = self.get_delta_weight(adapter).to(x.dtype), self.lora_B[adapter].bias
        bias = None if bias is None else (bias * self.scaling[adapter]).to(x.dtype)
        return F.linear(x, delta.T if self.fan_in_fan_out else delta, bias)


def make_sparse(layer: Any, name: str, without_pruned: Callable[[Tensor], Tensor]) -> None:
    """Change PEFT's `layer` in place, since PEFT and the optimizer already hold it and its parameters."""
    _require_plain_lora(layer, name, without_pruned)
    layer.__class__, layer.without_pruned = SparseLora, without_pruned


def _require_plain_lora(layer: Any, name: str, without_pruned: Callable[[Tensor], Tensor]) -> None:
    if type(layer) not in (lora.Linear, SparseLora) or layer.lora_variant:
        raise UserError(
            f"keep_sparse holds the zeros under plain LoRA, and {name} has another kind of adapter (such as "
            "DoRA) that would fill them. Use a LoraConfig with no variant, or train the weights themselves."
        )
    if not without_pruned(weight := layer.base_layer.weight.detach()).equal(weight):
        raise UserError(
            f"The adapter's initialisation has filled the zeros of {name}. Load the model again, and leave "
            "init_lora_weights at its default."
        )
