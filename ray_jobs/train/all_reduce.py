"""Trying the cluster's network as training will use it: Ray Train's workers sum a tensor together."""

import time
from concurrent.futures import wait
from functools import partial

from maskllm.errors import UserError
from ray_jobs.cluster.relay import Finished, Relay
from ray_jobs.cluster.resources import Request
from ray_jobs.train.workers import Workers

BYTES = {"gloo": 16 << 20, "nccl": 256 << 20}
ROUNDS = 3
SECONDS = 300  # for the workers to start, meet and finish
_ADVICE = (
    "Check that the nodes are idle and reach each other on any port. NCCL_SOCKET_IFNAME and "
    "GLOO_SOCKET_IFNAME choose the interface."
)


def bandwidths(nodes: list[str], gpu: bool) -> dict[str, float]:
    """Bytes a second over each link, by backend, with a worker on each entry of `nodes`."""
    with Workers(Request(len(nodes), cpus=0.01, gpu=gpu), 0, nodes) as workers:
        workers.relay.order(partial(_measure, gpu))
        workers.relay.order(None)
        if not wait([workers.fitting], timeout=SECONDS).done:
            raise UserError(f"An all-reduce did not finish in {SECONDS} s. {_ADVICE}")
        if error := workers.fitting.exception():
            raise UserError(f"An all-reduce failed: {str(error).strip().splitlines()[-1]} {_ADVICE}")
        found: dict[str, float] = workers.relay.receive()[-1].result
    return found


def _measure(gpu: bool, relay: Relay) -> None:
    import torch
    import torch.distributed as dist

    size, found = dist.get_world_size(), {}
    for backend in ("gloo", "nccl") if gpu else ("gloo",):
        group = dist.new_group(backend=backend)
        values = torch.ones(BYTES[backend] // 4, device="cuda" if backend == "nccl" else "cpu")
        times = []
        for round_ in range(1, ROUNDS + 1):
            began = time.perf_counter()
            dist.all_reduce(values.fill_(round_), group=group)
            last = values[-1].item()  # which waits for the GPU
            times.append(time.perf_counter() - began)
            if last != round_ * size or not (values == last).all():
                raise RuntimeError(f"{backend} gave a wrong sum.")
        found[backend] = 2 * (size - 1) / size * BYTES[backend] / min(times)  # NCCL's "bus bandwidth"
    if dist.get_rank() == 0:
        relay.send(Finished(found))
