"""One replica's Prometheus metrics."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest

from serve.engines.base import Engine

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self._registry = registry = CollectorRegistry()
        self.requests = Counter("maskllm_requests", "Requests ended.", ["route", "status"], registry=registry)
        self.prompt_tokens = Counter("maskllm_prompt_tokens", "Tokens read.", registry=registry)
        self.generated_tokens = Counter("maskllm_generated_tokens", "Tokens written.", registry=registry)
        self.first_token = Histogram(
            "maskllm_time_to_first_token_seconds", "Queueing included.", buckets=_SECONDS, registry=registry
        )
        self.waiting = Gauge("maskllm_requests_waiting", "Requests with no token yet.", registry=registry)
        self.running = Gauge("maskllm_requests_running", "Requests being answered.", registry=registry)
        sequences = Gauge("maskllm_engine_sequences", "Sequences in the engine.", registry=registry)
        sequences.set_function(engine.sequences)

    @contextmanager
    def measure(self) -> Iterator["Meter"]:
        meter = Meter(self, time.monotonic())
        self.waiting.inc()
        try:
            yield meter
        finally:
            (self.running if meter.started else self.waiting).dec()

    def snapshot(self, **labels: str) -> list[Metric]:
        families = [*self._registry.collect(), *(x for x in REGISTRY.collect() if x.name.startswith("vllm:"))]
        for family in families:
            samples = (sample for sample in family.samples if not sample.name.endswith("_created"))
            family.samples = [s._replace(labels=s.labels | labels) for s in samples]
        return families


@dataclass
class Meter:
    """Counts the work of one request."""

    metrics: Metrics
    arrived: float
    started: bool = False

    def count(self, prompt_tokens: int, generated_tokens: int) -> None:
        if not self.started:
            self.started = True
            self.metrics.first_token.observe(time.monotonic() - self.arrived)
            self.metrics.waiting.dec()
            self.metrics.running.inc()
        self.metrics.prompt_tokens.inc(prompt_tokens)
        self.metrics.generated_tokens.inc(generated_tokens)


def render(snapshots: list[list[Metric]]) -> bytes:
    """The snapshots of several replicas as one page."""
    families: dict[str, Metric] = {}
    for family in itertools.chain(*snapshots):
        if families.setdefault(family.name, family) is not family:
            families[family.name].samples += family.samples
    return generate_latest(SimpleNamespace(collect=families.values))
