"""The rows of `eval`'s table: which models they are, and loading each in turn."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from maskllm.config.evaluate import EvalOptions
from maskllm.errors import UserError
from maskllm.evaluation.rounding import baseline_rounding, rounded
from maskllm.inference.http_engine import is_server
from maskllm.kernels.sparse_linear.linear import kernel_name
from maskllm.masks import Mask, find_mask, load_mask
from maskllm.masks.load import apply_with_weights, load_unpacked, run_weights
from maskllm.model.layers import prunable_layers
from maskllm.model.loading import load_model
from maskllm.model.placement import fits, placed
from maskllm.model.precision import fast_dtype
from maskllm.packed import is_packed, unpack_model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    model: str
    mask_name: str = ""
    mask: Mask | None = field(default=None, compare=False)
    baseline: str = ""  # the format that the model is rounded to

    def label(self, shown: Callable[[str], str] = str) -> str:
        name = " + ".join(shown(part) for part in (self.model, self.mask_name) if part)
        return f"{name} in {self.baseline}" if self.baseline else name


def candidates(options: EvalOptions) -> list[Candidate]:
    """--model, then --compare, then --baselines. A mask that does not fit is refused here."""
    named = [(options.model, options.mask)]
    named += [
        (options.model, name) if not is_server(name) and find_mask(name) else (name, "")
        for name in options.compare
    ]
    base: Any = None
    if any(mask for _, mask in named):
        base = load_unpacked(replace(options, dtype="auto"))  # mapped, so only what a mask checks is read
    found = [Candidate(model, name, load_mask(name, base) if name else None) for model, name in named]
    for each in found:  # a run's weights are read again in their turn, so that no two are held at once
        if each.mask is not None and not run_weights(each.mask_name, each.mask, base):
            each.mask.require_applicable(base)
    dense = options.reference or options.model
    if options.baselines and not looks_dense(load_model(replace(options, model=dense, dtype="auto"))):
        raise UserError(
            f"--baselines rounds the dense model, and {dense} is pruned or quantised already. Name the dense "
            "model with --reference."
        )
    return found + [Candidate(dense, baseline=name) for name in dict.fromkeys(options.baselines)]


@contextmanager
def running(
    options: EvalOptions, candidate: Candidate, device: torch.device, by_blocks: bool = False
) -> Iterator[tuple[Any, str]]:
    """The model on `device`, and the method of its rounding if it is a baseline."""
    model: Any = load_model(replace(options, model=candidate.model))
    if is_packed(model.config) and (candidate.mask is not None or device.type == "cpu"):
        log.info("%s is unpacked to be scored, so no 2:4 kernel runs.", candidate.model)
        unpack_model(model, rounding_inputs=True)
    weights = {} if candidate.mask is None else run_weights(candidate.mask_name, candidate.mask, model)
    if is_packed(model.config):
        log.info("%s runs on %s.", candidate.model, kernel_name(device, model.dtype))
    method = ""
    with ExitStack() as stack:
        if by_blocks := by_blocks or not fits(model, device):
            log.info("The GPU has no room for %s, so it goes there a block at a time.", candidate.model)
        if by_blocks or device.type != "cpu":
            stack.enter_context(placed(model, device, by_blocks))
        if candidate.mask is not None:
            apply_with_weights(model, candidate.mask, weights)
        if options.dtype == "auto":
            stack.enter_context(fast_dtype(model))
        if candidate.baseline:
            rounding = baseline_rounding(candidate.baseline, layers := prunable_layers(model))
            stack.enter_context(rounded(layers, rounding))
            method = rounding.method
        yield model, method


def looks_dense(model: Any) -> bool:
    if getattr(model.config, "quantization_config", None):
        return False
    # The first rows of each layer show it, and the rest of a mapped model stays on disk.
    zeros = [float((x.weight.flatten(0, -2)[:8] == 0).float().mean()) for x in prunable_layers(model)]
    return sum(zeros) <= 0.1 * len(zeros)
