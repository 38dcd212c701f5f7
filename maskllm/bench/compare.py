"""Times one decoding step of a model, packed and then dense, at several batch sizes."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch

from maskllm.bench.timing import seconds
from maskllm.config.bench import BenchOptions
from maskllm.errors import UserError
from maskllm.exports.pack import pack_model
from maskllm.io.progress import progress_bar
from maskllm.kernels import kernel_name
from maskllm.masks.load import zeros_of_model
from maskllm.model.loading import max_positions
from maskllm.model.patterns import Pattern
from maskllm.model.weight_format import weight_format
from maskllm.packed import SparseLinear, format_name, is_packed, unpack_model


@dataclass(frozen=True)
class Timing:
    step_seconds: float
    layer_seconds: float  # of the 2:4 layers alone, run back to back
    peak_bytes: int | None  # on a GPU


@dataclass(frozen=True)
class Form:
    weight_bytes: int
    timings: dict[int, Timing | None]  # by batch size; None where memory ran out


@dataclass(frozen=True)
class BothForms:
    kernel: str
    dense: Form
    sparse: Form
    notes: list[str]


def check_context(hf_config: Any, options: BenchOptions) -> None:
    limit = max_positions(hf_config)
    if limit and options.context > limit:
        raise UserError(f"--context {options.context} is beyond the model's {limit} positions. Use less.")


def compare(model: Any, options: BenchOptions, device: torch.device) -> BothForms:
    """Takes a packed model, or a plain one with 2:4 zeros, and uses it up."""
    notes = [] if is_packed(model.config) else _pack_zeros(model)
    widths = {name: m.in_features for name, m in model.named_modules() if isinstance(m, SparseLinear)}
    kernel = kernel_name(device, model.dtype, weight_format(format_name(model.config)))
    try:
        sparse = _measure(model.to(device), widths, options, "Timing sparse")
        unpack_model(model)
    except torch.OutOfMemoryError as error:
        raise UserError("The model's dense form does not fit on this GPU. Use a larger one.") from error
    dense = _measure(model, widths, options, "Timing dense")
    return BothForms(kernel, dense, sparse, notes)


def _pack_zeros(model: Any) -> list[str]:
    mask = replace(zeros_of_model(model, model.name_or_path), pattern=Pattern(2, 4))  # packing checks it
    if not mask.names:
        raise UserError(
            f"{model.name_or_path} has no 2:4 sparse layer to time. Prune it first, with `maskllm run`."
        )
    return [
        "This folder stores its zeros, which saves neither bytes nor time: the sparse figures are what "
        "`maskllm export --format packed` gives, whose 16-bit layers take 9/16 of the bytes.",
        *pack_model(model, mask),
    ]


@torch.no_grad()
def _measure(model: Any, widths: dict[str, int], options: BenchOptions, label: str) -> Form:
    # A prompt is read once and its cache repeated: a step's time does not depend on the text.
    prompt = torch.arange(options.context - 1, device=model.device)[None] % 256
    cache = getattr(model(prompt, use_cache=True), "past_key_values", None)
    if cache is None:
        raise UserError("This model keeps no attention cache, so bench cannot time its decoding.")
    timings: dict[int, Timing | None] = {}
    for batch in progress_bar(sorted(set(options.batch_sizes)), desc=label):
        try:
            timings[batch] = _time_batch(model, widths, copy.deepcopy(cache), batch)
        except torch.OutOfMemoryError:
            timings[batch] = None
    return Form(sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())), timings)


def _time_batch(model: Any, widths: dict[str, int], cache: Any, batch: int) -> Timing:
    device = model.device
    cache.reorder_cache(torch.zeros(batch, dtype=torch.long, device=device))
    tokens = torch.zeros(batch, 1, dtype=torch.long, device=device)

    def step() -> None:
        scratch = copy.copy(cache)  # the step grows this copy, so every repeat sees the same context
        scratch.layers = [copy.copy(layer) for layer in cache.layers]
        model(tokens, past_key_values=scratch, use_cache=True).logits.argmax(-1)

    inputs = {width: torch.randn(batch, width, device=device, dtype=model.dtype) for width in widths.values()}
    calls = [(model.get_submodule(name), inputs[width]) for name, width in widths.items()]

    def layers() -> None:
        for layer, x in calls:
            layer(x)

    step_seconds, layer_seconds, peak = seconds(step, device), seconds(layers, device), None
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        step()
        peak = torch.cuda.max_memory_allocated(device)
    return Timing(step_seconds, layer_seconds, peak)
