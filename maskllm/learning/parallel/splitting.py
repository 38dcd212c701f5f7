"""Which models DeepSpeed can split by tensor parallelism, and the config that it must see to do so."""

import copy
import fnmatch
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from maskllm.model.attention_sizes import common_key_value_heads
from maskllm.model.attributes import holding
from maskllm.model.layers import text_decoder

# The ways to cut a layer, of those in transformers' plans, that DeepSpeed knows.
STYLES = {
    *("colwise", "colwise_rep", "colwise_gather_output", "rowwise", "embedding_rowwise"),
    *("replicated", "replicated_with_grad_allreduce"),
}


def can_split(model: Any) -> bool:
    plan = _plan_in_use(decoder := text_decoder(model))
    if not plan or not set(plan.values()) <= STYLES or any(p.ndim == 3 for p in model.parameters()):
        return False
    # Only linear layers are cut. A tensor beside them with a value for each head would stay whole.
    owners = {pattern.rpartition(".")[0] for pattern, style in plan.items() if style == "colwise"}
    holders = [name.rpartition(".")[0] for name, _ in decoder.named_parameters()]
    return not any(fnmatch.filter(holders, f"*{owner}") for owner in owners)


@contextmanager
def described_for_deepspeed(decoder: Any) -> Iterator[None]:
    """It cuts the attention of all layers by one count of heads, and refuses styles that no layer uses."""
    shown = copy.deepcopy(decoder.config)
    if shown.is_heterogeneous:
        shown.per_layer_config, shown.num_key_value_heads = None, common_key_value_heads(decoder.config)
    shown.base_model_tp_plan = _plan_in_use(decoder)
    with holding(decoder, "config", shown), holding(decoder, "_tp_plan", shown.base_model_tp_plan):
        yield


def _plan_in_use(decoder: Any) -> dict[str, str]:
    """A family's plan also names layers, such as experts, that only some of its models have."""
    names = [name for name, _ in (*decoder.named_modules(), *decoder.named_parameters())]
    plan = decoder.config.get_text_config().base_model_tp_plan or {}
    return {pattern: style for pattern, style in plan.items() if fnmatch.filter(names, f"*{pattern}")}
