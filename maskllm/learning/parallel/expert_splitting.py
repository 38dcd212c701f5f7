"""Dividing a model's experts among workers. transformers does it, and sends each token to its experts."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from maskllm.learning.parallel.ranks import Group
from maskllm.model.layers import experts_in, text_decoder

_STYLES = {"grouped_gemm", "ep_dispatch_experts"}


def splittable_experts(model: Any) -> int:
    """How many a block has, or 0 if transformers has no plan to divide them."""
    counts = {len(weight) for stack in experts_in(text_decoder(model)) for weight in stack.parameters(False)}
    return counts.pop() if len(counts) == 1 and set(_plan(model).values()) == _STYLES else 0


def split_experts(decoder: Any, peers: Group, device: torch.device) -> None:
    """Each parameter of the experts shrinks in place to this worker's share. All else stays whole."""
    from transformers.distributed.tensor_parallel import apply_expert_parallelism

    own = {stack: dict(stack.named_parameters(recurse=False)) for stack in experts_in(decoder)}
    for stack in own:  # it wraps the method that it finds, and rounding changes the class afterwards
        stack.forward = partial(_forward_of_class, stack)
    mesh = DeviceMesh.from_group(peers.handle, device.type)
    apply_expert_parallelism(decoder, mesh, mesh, _plan(decoder))
    for stack, parameters in own.items():
        for name, parameter in parameters.items():
            parameter.data = getattr(stack, name).to_local().detach()
            setattr(stack, name, parameter)


def _plan(model: Any) -> dict[str, str]:
    return getattr(model.config.get_text_config(), "base_model_ep_plan", None) or {}


def _forward_of_class(module: nn.Module, *arguments: Any) -> Any:
    return type(module).forward(module, *arguments)
