"""Making a stock model fast and small from outside. Each change is undone when `undo` closes."""

import functools
import logging
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from maskllm.data import Batch
from maskllm.model.attributes import holding

log = logging.getLogger(__name__)

MASKLESS = "maskllm_causal"
_say_once = functools.cache(log.info)


def wrap_blocks(
    decoder: Any, blocks: list[nn.Module], compiled: bool, recompute: int, undo: ExitStack
) -> None:
    """Compile each block, and checkpoint the first ones. The model stays in evaluation mode: no dropout."""
    for index, block in enumerate(blocks):
        forward: Any = torch.compile(block.forward, dynamic=False) if compiled else block.forward
        if index < recompute:
            forward = functools.partial(checkpoint, forward, use_reentrant=False, preserve_rng_state=False)
        undo.enter_context(holding(block, "forward", forward))
    if compiled:
        # With a gradient for its input too, the first block needs no compilation of its own.
        hook = decoder.get_input_embeddings().register_forward_hook(
            lambda _module, _inputs, output: output.requires_grad_(torch.is_grad_enabled())
        )
        undo.callback(hook.remove)


def skip_mask_building(decoder: Any, blocks: list[nn.Module], example: Batch, undo: ExitStack) -> bool:
    """transformers waits for the GPU in each forward pass, to find that plain causal attention needs no mask.

    Where it finds so for every block, switch to the same attention under a name that has no mask builder.
    Returns whether the forward pass now builds none.
    """
    if example.last_visible is not None:
        return True  # the batch brings its own mask
    if example.position_ids is not None or not attends_plainly(decoder, blocks, example):
        return False
    transformers.AttentionInterface.register(MASKLESS, sdpa_attention_forward)
    undo.callback(decoder.set_attn_implementation, "sdpa")
    decoder.set_attn_implementation(MASKLESS)
    return bool(decoder.config._attn_implementation == MASKLESS)


@torch.no_grad()
def attends_plainly(decoder: Any, blocks: list[nn.Module], example: Batch) -> bool:
    """Whether each token sees all before it in every block, with no sliding window or bias."""
    if decoder.config._attn_implementation != "sdpa" or not decoder.is_backend_compatible():
        return False
    masks: list[object] = []

    def note(_block: nn.Module, _args: object, keywords: dict[str, object]) -> None:
        masks.append(keywords.get("attention_mask", "not passed by name"))

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(note, with_kwargs=True))
        decoder(input_ids=example.input_ids, use_cache=False)
    return all(mask is None for mask in masks)


def _forbid_waiting(forbidden: bool) -> None:
    with warnings.catch_warnings(action="ignore"):  # torch calls this a prototype
        torch.cuda.set_sync_debug_mode("error" if forbidden else "default")


def as_cuda_graph(
    work: Callable[[Batch], None], example: Batch, stream: torch.cuda.Stream | None = None
) -> Callable[[Batch], None]:
    """Record `work` once and replay it, since a small model otherwise waits for its own launches."""
    inputs = example.map(torch.clone)
    if not (graph := record_graph(functools.partial(work, inputs), stream or torch.cuda.Stream())):
        return work

    def replay(batch: Batch) -> None:
        for name, field in vars(inputs).items():
            if field is not None:
                field.copy_(getattr(batch, name))
        graph.replay()

    return replay


def record_graph(work: Callable[[], None], stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph | None:
    """It runs `work` twice beforehand. None if that waits for the GPU."""
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.empty_cache()  # a new stream cannot reuse what is cached for another
    try:
        with torch.cuda.stream(stream):
            work()
            _forbid_waiting(True)
            work()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        _say_once("This model waits for the GPU in its forward pass, so it runs without a CUDA graph.")
        return None
    finally:
        _forbid_waiting(False)
        torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        work()
    return graph
