"""Picks the fastest kernel variant for a GPU, a weight's shape and a row count, once, and remembers it."""

import hashlib
import os
from bisect import bisect_left
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from maskllm.kernels import driver
from maskllm.kernels.candidates import Gpu, candidates
from maskllm.kernels.compiler import cache_folder, remember
from maskllm.kernels.variants import Operands, Variant, build, ceil_div, launch, load, new_result
from maskllm.progress import progress_bar

# A row count uses the choice made for the next of these, or for the last.
ROW_COUNTS = (8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 4096)


class _Layer(NamedTuple):
    device: int
    dtype: torch.dtype
    fp8: bool
    features: int
    inputs: int


_chosen: dict[tuple[_Layer, int], Variant] = {}


def choose(operands: Operands) -> Variant:
    rows = ROW_COUNTS[min(bisect_left(ROW_COUNTS, operands.x.shape[0]), len(ROW_COUNTS) - 1)]
    key = _layer(operands), rows
    if key not in _chosen:
        _choose(operands, [rows])
    return _chosen[key]


def choose_all(operands: Operands) -> None:
    """Choose for every row count; the operands' own is ignored."""
    _choose(operands, [rows for rows in ROW_COUNTS if (_layer(operands), rows) not in _chosen])


def describe_gpu(device: int) -> Gpu:
    found: Any = torch.cuda.get_device_properties(device)
    hopper = (found.major, found.minor) == (9, 0)
    return Gpu(hopper, found.multi_processor_count, found.shared_memory_per_block_optin)


def build_all(variants: Iterable[Variant], dtype: torch.dtype, device: int) -> None:
    """Fill the disk cache on all cores."""
    with ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0)))) as pool:
        list(pool.map(lambda variant: build(variant, dtype, device), set(variants)))


def _layer(operands: Operands) -> _Layer:
    x, y = operands.x, operands.y
    return _Layer(x.get_device(), x.dtype, operands.scale is not None, y.shape[1], x.shape[1])


def _choose(operands: Operands, row_counts: list[int]) -> None:
    device, dtype, fp8, features, inputs = layer = _layer(operands)
    driver.bind_context(device)
    undecided = {}
    for rows in row_counts:
        options, path = candidates(describe_gpu(device), rows, features, inputs, fp8), _record(layer, rows)
        saved = path.read_bytes() if os.access(path, os.R_OK) else b""
        choice = next((option for option in options if repr(option).encode() == saved), None)
        # Nothing can be timed during a graph capture, so the best guess stands for this process.
        if choice or torch.cuda.is_current_stream_capturing():
            _chosen[layer, rows] = choice or options[0]
            load(_chosen[layer, rows], dtype, device)
        else:
            undecided[rows] = options
    if not undecided:
        return
    build_all((option for options in undecided.values() for option in options), dtype, device)
    # Copies push each other out of the L2 cache, as a model's other layers would.
    values, meta = operands.values, operands.meta
    count = min(8, ceil_div(2 * torch.cuda.get_device_properties(device).L2_cache_size, values.nbytes))
    weights = [(values, meta)] + [(values.clone(), meta.clone()) for _ in range(count)]
    generator = torch.Generator(values.device).manual_seed(0)  # leaves the caller's random state alone
    for rows, options in progress_bar(undecided.items(), desc=f"Tuning {features} x {inputs}", leave=False):
        x = operands.x.new_empty(rows, inputs).normal_(generator=generator)
        y = new_result(x, features)
        calls = [
            Operands(x, y, *pair, operands.scale, None) for pair in weights[: None if rows <= 512 else 2]
        ]
        times = _time([option for option in options if load(option, dtype, device).resident_clusters], calls)
        _chosen[layer, rows] = min(times, key=times.__getitem__)
        remember(_record(layer, rows), repr(_chosen[layer, rows]).encode())


def _time(options: list[Variant], calls: list[Operands]) -> dict[Variant, float]:
    """Each option's best of 3 rounds. They take turns, so that a drifting clock favours none."""
    between = calls[0].x.new_zeros(1024)
    rounds = []
    for option in options * 3:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # Holds the GPU while the launches queue up, so that Python's pace is not what is timed.
        torch.cuda._sleep(150_000 * len(calls))
        start.record()
        for operands in calls:
            launch(option, operands)
            between.zero_()  # in a model some small kernel comes between two products
        end.record()
        rounds.append((option, start, end))
    end.synchronize()
    return {
        option: min(start.elapsed_time(end) for timed, start, end in rounds if timed is option)
        for option in options
    }


def _record(layer: _Layer, rows: int) -> Path:
    kind = str(layer.dtype).removeprefix("torch.") + "-fp8" * layer.fp8
    name = f"{kind}-{layer.features}x{layer.inputs}-{rows}.txt"
    return cache_folder() / f"choices-{_fingerprint(layer.device)}" / name


@cache
def _fingerprint(device: int) -> str:
    """Choices hold for one kind of GPU and one version of the kernels."""
    digest = hashlib.sha256(f"{torch.cuda.get_device_name(device)} {describe_gpu(device)}".encode())
    for source in sorted(Path(__file__).parent.glob("*.cu*")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]
