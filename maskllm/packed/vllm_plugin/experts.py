"""vLLM's method for a block's packed experts. vLLM does the routing and the sums over ranks."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from maskllm.errors import UserError
from maskllm.kernels.sparse_linear.experts import sparse_experts, warm_up_experts
from maskllm.kernels.sparse_linear.stacks import PackedExperts, arrange_experts, reference_experts
from maskllm.model.weight_format import WeightFormat
from maskllm.packed.layer import PARTS, unpacked
from maskllm.packed.spec import EXPERT_WEIGHTS
from maskllm.packed.vllm_plugin.dense import hand_over
from maskllm.packed.vllm_plugin.weights import LayerMatrix

GATE_UP, DOWN = EXPERT_WEIGHTS.values()


class PackedExpertsMethod(FusedMoEMethodBase):  # type: ignore[misc]
    def __init__(self, moe: Any, name: str, format: WeightFormat) -> None:
        super().__init__(moe)
        self.name, self.format = name, format
        self.gate_up, self.down = (LayerMatrix(name, format, prefix) for prefix in (GATE_UP, DOWN))
        lora = get_current_vllm_config().lora_config
        if format.sparse and lora and "experts" in (lora.target_modules or ["experts"]):
            raise UserError(
                "vLLM cannot add a LoRA adapter to packed experts. Name the other layers, as in "
                "--lora-target-modules qkv_proj o_proj, or merge the adapter and export again."
            )

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra: Any,
    ) -> None:
        if layer.activation.value != "silu" or layer.apply_router_weight_on_input or self.moe.has_bias:
            raise UserError(
                f"{self.name} is no plain SiLU-gated MLP, so it cannot run packed. Use --format hf."
            )
        self.experts, hidden, width = num_experts, hidden_size, intermediate_size_per_partition
        sizes = {
            "hidden_size": hidden,
            "intermediate_size_per_partition": width,
            "params_dtype": params_dtype,
        }
        self._arguments = {"num_experts": num_experts, **sizes, **extra}
        self.gate_up.create(layer, num_experts * 2 * width, hidden, False, params_dtype)
        self.down.create(layer, num_experts * hidden, width, self.moe.tp_size > 1, params_dtype)
        # vLLM's own loader goes by each family's names, and passes over those that it does not know.
        layer.load_weights = partial(self._load, layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        stack = PackedExperts(self.gate_up.loaded(layer), self.down.loaded(layer), self.experts)
        theirs = {"w13_": stack.gate_up, "w2_": stack.down}
        if self.format.sparse:
            warm_up_experts(stack := arrange_experts(stack))
        elif method := hand_over(layer, theirs, lambda x: x.create_weights(layer, **self._arguments)):
            layer._replace_quant_method(method)
            return
        else:
            stack = PackedExperts(unpacked(stack.gate_up), unpacked(stack.down), self.experts)
        self.gate_up.hold(layer, stack.gate_up)
        self.down.hold(layer, stack.down)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Tensor:
        stack = PackedExperts(self.gate_up.get(layer), self.down.get(layer), self.experts)
        run = sparse_experts if self.format.sparse else reference_experts
        return run(x, stack, topk_ids, topk_weights, layer.expert_map)

    def _load(self, layer: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[str]:
        """Take this rank's experts, and its share of their width."""
        rank, ranks, everyone = self.moe.tp_rank, self.moe.tp_size, layer.global_num_experts
        places = range(everyone) if layer.expert_map is None else layer.expert_map.tolist()
        for name, stored in weights:
            if not name.endswith(PARTS):
                continue  # a placeholder, under the name that the family's files have for it
            stored = stored.unflatten(0, (everyone, -1))
            if name.startswith(GATE_UP):
                stored = stored.unflatten(1, (2, ranks, -1))[:, :, rank]
            elif stored.ndim == 3:  # and not a scale for each row
                stored = stored.unflatten(2, (ranks, -1))[:, :, rank]
            own = layer.get_parameter(name).data.view(self.experts, *stored.shape[1:])
            for expert, place in enumerate(places):
                if place >= 0:
                    own[place].copy_(stored[expert])
            yield name
