"""`sparse_experts`: the weighted sum of each token's chosen experts."""

from torch import Tensor

from maskllm.kernels.sparse_linear.stacks import PackedExperts, reference_experts


def sparse_experts(
    x: Tensor, stack: PackedExperts, topk_ids: Tensor, topk_weights: Tensor, expert_map: Tensor | None = None
) -> Tensor:
    """Send each token of x, [tokens, hidden], through its experts, and add up their weighted outputs.

    `topk_ids` and `topk_weights` are [tokens, k]. `expert_map` gives each id's place in `stack`, or -1 if
    another rank holds it. An id that names none of these experts, such as -1 for padding, adds nothing.
    """
    if (
        x.shape[1:] != (stack.hidden,)
        or topk_ids.shape != topk_weights.shape
        or topk_ids.shape[:-1] != (len(x),)
    ):
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (x, topk_ids, topk_weights))
        raise ValueError(f"Experts need [tokens, {stack.hidden}], [tokens, k] and [tokens, k], not {shapes}.")
    return reference_experts(x, stack, topk_ids, topk_weights, expert_map)


def warm_up_experts(stack: PackedExperts) -> None:
    """Compile and tune for every token count now, so that no later call has to."""
