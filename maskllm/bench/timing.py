"""The one way that we time: on a GPU, replays of a CUDA graph, so that Python's pace does not count."""

import statistics
import timeit
import warnings
from collections.abc import Callable
from itertools import pairwise

import torch


def seconds(work: Callable[[], object], device: torch.device, repeats: int = 9) -> float:
    """The median time of `work`, after a first call that may compile and tune."""
    work()
    if device.type != "cuda":
        return statistics.median(timeit.repeat(work, number=1, repeat=3))
    if _waits_for_gpu(work):
        return _gpu_seconds(work, repeats)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()  # libraries set up a workspace for each stream
    with torch.cuda.graph(graph, stream=stream):
        work()
    return _gpu_seconds(graph.replay, repeats)


def _waits_for_gpu(work: Callable[[], object]) -> bool:
    """Work that reads a result back, as some expert routing does, cannot be captured."""
    with warnings.catch_warnings(action="ignore"):  # the mode warns that it is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def _gpu_seconds(work: Callable[[], object], repeats: int) -> float:
    work()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        work()
        event.record()
    events[-1].synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in pairwise(events))) / 1000
