"""Picks the fastest kernel variant for a GPU, a weight's shape and a row count, once, and remembers it."""

import hashlib
import os
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from maskllm.io.progress import progress_bar
from maskllm.kernels.sparse_linear import driver
from maskllm.kernels.sparse_linear.activations import gathered_activations, rounded_activations
from maskllm.kernels.sparse_linear.candidates import Gpu, candidates, expert_candidates
from maskllm.kernels.sparse_linear.compiler import cache_folder, remember
from maskllm.kernels.sparse_linear.packing import PackedWeight
from maskllm.kernels.sparse_linear.routing import MOST_PAIRS, route
from maskllm.kernels.sparse_linear.tiles import Encoding
from maskllm.kernels.sparse_linear.variants import Operands, Variant, build, launch, load, new_result

ROW_COUNTS = (8, 16, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024, 1536, 2048, 4096)


class _TunedShape(NamedTuple):
    device: int
    dtype: torch.dtype
    encoding: Encoding
    features: int
    inputs: int
    experts: int

    def row_counts(self) -> Sequence[int]:
        """For experts a row is a pair of a token and an expert."""
        if not self.encoding.grouped:
            return ROW_COUNTS
        return [2**power for power in range(1, min(MOST_PAIRS // 2, 1024 * self.experts).bit_length())]

    def options(self, rows: int) -> list[Variant]:
        gpu = describe_gpu(self.device)
        if self.encoding.grouped:
            return expert_candidates(gpu, rows, self.experts, self.inputs, self.encoding)
        return candidates(gpu, rows, self.features, self.inputs, self.encoding)


_chosen: dict[tuple[_TunedShape, int], Variant] = {}


def tuned_rows(rows: int, counts: Sequence[int] = ROW_COUNTS) -> int:
    """A row count uses the choice made for the next of `counts`, or for the last."""
    return counts[min(bisect_left(counts, rows), len(counts) - 1)]


def choose(operands: Operands, rows: int) -> Variant:
    shape = _shape_of(operands)
    rows = tuned_rows(rows, shape.row_counts())
    if (shape, rows) not in _chosen:
        _choose(operands, [rows])
    return _chosen[shape, rows]


def choose_all(operands: Operands) -> None:
    """Choose for every row count; the operands' own is ignored."""
    shape = _shape_of(operands)
    _choose(operands, [rows for rows in shape.row_counts() if (shape, rows) not in _chosen])


def describe_gpu(device: torch.device | str | int) -> Gpu:
    found: Any = torch.cuda.get_device_properties(device)
    hopper = (found.major, found.minor) == (9, 0)
    return Gpu(hopper, found.multi_processor_count, found.shared_memory_per_block_optin)


def build_all(variants: Iterable[Variant], dtype: torch.dtype, device: int) -> None:
    """Fill the disk cache on all cores."""
    with ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0)))) as pool:
        list(pool.map(lambda variant: build(variant, dtype, device), set(variants)))


def _shape_of(operands: Operands) -> _TunedShape:
    x, sizes = operands.x, (operands.features, operands.x.shape[1], operands.experts)
    return _TunedShape(x.get_device(), operands.y.dtype, operands.encoding, *sizes)


def _choose(operands: Operands, row_counts: list[int]) -> None:
    device, dtype, _, features, inputs, _ = shape = _shape_of(operands)
    driver.bind_context(device)
    undecided = {}
    for rows in row_counts:
        options = shape.options(rows)
        path = _record(shape, rows)
        saved = path.read_bytes() if os.access(path, os.R_OK) else b""
        choice = next((option for option in options if repr(option).encode() == saved), None)
        # Nothing can be timed during a graph capture, so the best guess stands for this process.
        if choice or torch.cuda.is_current_stream_capturing():
            _chosen[shape, rows] = choice or options[0]
            load(_chosen[shape, rows], dtype, device)
        else:
            undecided[rows] = options
    if not undecided:
        return
    build_all((option for options in undecided.values() for option in options), dtype, device)
    # Copies push each other out of the L2 cache, as a model's other layers would.
    weight, cache_bytes = operands.weight, torch.cuda.get_device_properties(device).L2_cache_size
    copies = min(12, 2 * cache_bytes // weight.values.nbytes + (operands.runs is None))
    weights = [weight] + [_copy(weight) for _ in range(copies)]
    generator = torch.Generator(weight.values.device).manual_seed(0)  # leaves the caller's random state alone
    for rows, options in progress_bar(undecided.items(), desc=f"Tuning {features} x {inputs}", leave=False):
        calls = (_trials if operands.runs is None else _expert_trials)(operands, weights, rows, generator)
        times = _time([option for option in options if load(option, dtype, device).resident], calls)
        _chosen[shape, rows] = min(times, key=times.__getitem__)
        remember(_record(shape, rows), repr(_chosen[shape, rows]).encode())


def _trials(
    like: Operands, weights: list[PackedWeight], rows: int, generator: torch.Generator
) -> list[Operands]:
    source = like.y.new_empty(rows, like.x.shape[1]).normal_(generator=generator)
    x, x_scale = rounded_activations(source) if like.encoding.fp8_x else (source, None)
    y = new_result(x, like.weight)
    return [Operands(x, y, each, None, x_scale) for each in weights[: None if rows <= 512 else 2]]


def _expert_trials(
    like: Operands, weights: list[PackedWeight], pairs: int, generator: torch.Generator
) -> list[Operands]:
    """Each call has its own routing, in which the busiest experts get a few times the mean."""
    k, trials = min(2, like.experts), []
    source = like.y.new_empty(pairs // k, like.x.shape[1]).normal_(generator=generator)
    for i in range(max(6, len(weights)) if pairs <= 512 else 2):
        liking = source.new_empty(like.experts, dtype=torch.float32).log_normal_(0, 0.5, generator=generator)
        routes = route(
            torch.multinomial(liking.expand(len(source), -1), k, generator=generator), like.experts
        )
        x, x_scale = gathered_activations(source, routes.rows, like.encoding.fp8_x)
        y, weight = source.new_empty(len(x), like.y.shape[1]), weights[i % len(weights)]
        trials.append(like._replace(x=x, y=y, weight=weight, x_scale=x_scale, runs=routes.runs))
    return trials


def _copy(weight: PackedWeight) -> PackedWeight:
    return PackedWeight._make(part.clone() if isinstance(part, torch.Tensor) else part for part in weight)


def _time(options: list[Variant], calls: list[Operands]) -> dict[Variant, float]:
    """Each option's best of 3 rounds. They take turns, so that a drifting clock favours none."""
    between = calls[0].y.new_zeros(1024)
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
    return {o: min(start.elapsed_time(end) for timed, start, end in rounds if timed is o) for o in options}


def _record(shape: _TunedShape, rows: int) -> Path:
    kind = str(shape.dtype).removeprefix("torch.") + "".join(f"-{int(part)}" for part in shape.encoding)
    name = f"{kind}-{shape.experts}x{shape.features}x{shape.inputs}-{rows}.txt"
    return cache_folder() / f"choices-{_fingerprint(shape.device)}" / name


@cache
def _fingerprint(device: int) -> str:
    """Choices hold for one kind of GPU and one version of the kernels."""
    digest = hashlib.sha256(f"{torch.cuda.get_device_name(device)} {describe_gpu(device)}".encode())
    for source in sorted(Path(__file__).parent.glob("*.cu*")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]
