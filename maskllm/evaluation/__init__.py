"""Scoring models: perplexity by named protocols, LAMBADA, and distance from a reference model."""

from maskllm.evaluation.for_eval import Evaluation, evaluate
from maskllm.evaluation.in_memory import perplexity, score_task
from maskllm.evaluation.score import Score
from maskllm.evaluation.tokens import encode

__all__ = ["Evaluation", "Score", "encode", "evaluate", "perplexity", "score_task"]
