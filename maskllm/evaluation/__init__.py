"""Scoring models: perplexity by named protocols, LAMBADA, and distance from a reference model."""

from maskllm.evaluation.compare import Evaluation, evaluate, score_task, wikitext2
from maskllm.evaluation.score import Score, perplexity
from maskllm.evaluation.tokens import encode
from maskllm.evaluation.windows import Window, sliding_windows

__all__ = [
    "Evaluation",
    "Score",
    "Window",
    "encode",
    "evaluate",
    "perplexity",
    "score_task",
    "sliding_windows",
    "wikitext2",
]
