"""The speeds that a run's report quotes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from maskllm.evaluation.for_run import RunComparison
from maskllm.model.layers import Layer
from maskllm.report import speeds
from maskllm.report.run import RunReport


def with_speeds(
    report: RunReport, comparison: RunComparison, model: Any, pruned: Sequence[Layer]
) -> RunReport:
    """Estimated for the user's held-out requests and the dense model's replies, where there are any."""
    config, load = comparison.config, speeds.Load()
    asked = zip(comparison.comparison.prompts, comparison.dense.replies, strict=False)
    chats = [(prompt.ids, reply.length + reply.stopped) for prompt, reply in asked if prompt.has_end]
    if chats and (config.data or config.prompts):
        load = speeds.Load.of(*zip(*chats, strict=True))
    estimate = speeds.Estimate(model, load, config)
    choices = [
        replace(choice, estimated_speedups=estimate.speedups(estimate.products(choice.format, pruned)))
        for choice in report.choices
    ]
    return replace(report, choices=choices, speed_basis=speeds.basis(load))
