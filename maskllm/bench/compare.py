"""Times one decoding step of a model, packed and then dense, at several batch sizes."""

import copy
from dataclasses import replace
from typing import Any

import torch

from maskllm.bench.timing import seconds
from maskllm.config import Config
from maskllm.errors import UserError
from maskllm.exports.pack import pack_model
from maskllm.io.progress import progress_bar
from maskllm.kernels.sparse_linear.linear import kernel_name
from maskllm.masks.load import zeros_of_model
from maskllm.model import loading
from maskllm.model.patterns import Pattern
from maskllm.model.placement import size_of
from maskllm.model.weight_format import weight_format
from maskllm.packed import SparseLinear, format_name, is_packed, unpack_model

Figures = dict[str, Any]


def compare(options: Config) -> dict[str, Any]:
    """Takes a packed model, or a plain one with 2:4 zeros. A figure is None where memory ran out."""
    config, device = loading.load_config(options), loading.pick_device(options)
    if not is_packed(config):
        loading.require_dense(config)
    if (limit := loading.max_positions(config)) and options.context > limit:
        raise UserError(f"--context {options.context} is beyond the model's {limit} positions. Use less.")
    model: Any = loading.load_model(options)
    notes = [] if is_packed(config) else _pack_zeros(model)
    widths = {name: m.in_features for name, m in model.named_modules() if isinstance(m, SparseLinear)}
    kernel = kernel_name(device, model.dtype, weight_format(format_name(model.config)))
    try:
        sparse_bytes, sparse = _measure(model.to(device), widths, options, "Timing sparse")
        unpack_model(model)
    except torch.OutOfMemoryError as error:
        raise UserError("The model's dense form does not fit on this GPU. Use a larger one.") from error
    dense_bytes, dense = _measure(model, widths, options, "Timing dense")
    rows = [_row(batch, dense[batch], sparse[batch]) for batch in dense]
    return {
        "kernel": kernel,
        "context": options.context,
        "weight_bytes": {"dense": dense_bytes, "sparse": sparse_bytes},
        "against": "dense",
        "measured_on": f"one decoding step at a context of {options.context}, in transformers",
        "batches": rows,
        "notes": notes + ["Memory ran out where a time is missing."] * (not all(x["speedup"] for x in rows)),
    }


def _row(batch: int, dense: Figures, sparse: Figures) -> Figures:
    row: Figures = {"batch": batch}
    for key in "ms", "tokens_per_second", "peak_gb":
        row |= {f"dense_{key}": dense.get(key), f"sparse_{key}": sparse.get(key)}
    for name, key in ("speedup", "ms"), ("layer_speedup", "layer_seconds"):
        row[name] = dense[key] / sparse[key] if dense.get(key) and sparse.get(key) else None
    return row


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
def _measure(
    model: Any, widths: dict[str, int], options: Config, label: str
) -> tuple[int, dict[int, Figures]]:
    """The weights' bytes, and each batch's figures."""
    # A prompt is read once and its cache repeated: a step's time does not depend on the text.
    prompt = torch.arange(options.context - 1, device=model.device)[None] % 256
    cache = getattr(model(prompt, use_cache=True), "past_key_values", None)
    if cache is None:
        raise UserError("This model keeps no attention cache, so bench cannot time its decoding.")
    timings = {}
    for batch in progress_bar(sorted(set(options.batch_sizes)), desc=label):
        try:
            timings[batch] = _time_batch(model, widths, copy.deepcopy(cache), batch)
        except torch.OutOfMemoryError:
            timings[batch] = {}
    return size_of(model), timings


def _time_batch(model: Any, widths: dict[str, int], cache: Any, batch: int) -> Figures:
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

    taken = seconds(step, device)
    found = {"ms": taken * 1000, "tokens_per_second": batch / taken}
    if calls:  # packed experts are not among them
        found["layer_seconds"] = seconds(layers, device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        step()
        found["peak_gb"] = torch.cuda.max_memory_allocated(device) / 1e9
    return found
