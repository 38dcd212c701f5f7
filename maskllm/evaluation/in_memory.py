"""Scoring a model that the caller has in memory."""

from typing import Any

from transformers import PreTrainedTokenizerBase

from maskllm.config.evaluate import EvalOptions
from maskllm.data import Samples
from maskllm.errors import UserError
from maskllm.evaluation.model_inputs import logit_count, window_for
from maskllm.evaluation.passages import samples_task
from maskllm.evaluation.score import Score
from maskllm.evaluation.tasks import open_task
from maskllm.model.precision import fast_dtype


def perplexity(model: Any, samples: Samples, windows: int | None = None) -> Score:
    """Score the first `windows` of `samples`, or all of them, on the model's device."""
    with fast_dtype(model):
        return samples_task({}, samples, windows).score(model)


def score_task(
    model: Any, tokenizer: PreTrainedTokenizerBase, options: EvalOptions, reference: Any = None
) -> Score:
    """Score a model in memory, on its own device. A `reference` model adds KL divergence and agreement."""
    if logit_count(model.config) != logit_count((reference or model).config):
        raise UserError("--reference has another vocabulary than the model. Give the model's dense form.")
    task = open_task(options, tokenizer, window_for(options, model.config)).fitted(model, reference)
    with fast_dtype(model), fast_dtype(reference or model):
        return task.score(model, reference)
