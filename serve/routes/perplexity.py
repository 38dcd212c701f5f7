"""POST /v1/perplexity, by the protocol of `maskllm eval`."""

import math
from typing import Annotated

from fastapi import Response
from fastapi.responses import JSONResponse
from pydantic import Field

from maskllm.errors import UserError
from maskllm.evaluation.windows import sliding_windows, window_stride
from serve.engines.base import Sampling
from serve.errors import ApiError
from serve.generation import Call, interleave
from serve.routes.common import Body, CurrentCall, Items, Json, must_be

_SCORE = Sampling(max_tokens=0, logprobs=0, score_prompt=True)
_Texts = Annotated[Items[str], Field(min_length=1)]
_WINDOWS_AT_ONCE = 8  # one long text must not crowd out other requests
_MAX_LOSS = 700.0  # the largest whose exponential is a float


class PerplexityBody(Body):
    text: Annotated[str | _Texts, must_be("a string or a list of strings")] = Field(examples=["A cat sat."])
    model: str | None = None
    window: int | None = Field(None, ge=2, description="Tokens read at once. Default: up to 2048.")
    stride: int | None = Field(None, ge=1, description="Tokens between windows. Default: `window` - 1.")
    details: bool = Field(False, description="Add each token's text and log-probability.")


def _summary(logprobs: list[float]) -> Json:
    loss = -math.fsum(logprobs) / len(logprobs)
    return {"perplexity": math.exp(min(loss, _MAX_LOSS)), "tokens": len(logprobs)}


async def _logprobs(call: Call, texts: list[list[int]], window: int, stride: int) -> list[list[float]]:
    """For each text, the log-probability of every token but the first."""
    work = [
        (text, part) for text, ids in enumerate(texts) for part in sliding_windows(len(ids), window, stride)
    ]
    streams = [call.steps(texts[text][part.start : part.end], _SCORE) for text, part in work]
    logprobs = [[0.0] * (len(ids) - 1) for ids in texts]
    async for index, step in interleave(streams, _WINDOWS_AT_ONCE):
        text, (_, end, first) = work[index]
        logprobs[text][first - 1 : end - 1] = [token.logprob for token in step.prompt[first - end :]]
    return logprobs


async def perplexity(body: PerplexityBody, call: CurrentCall) -> Response:
    model, given = call.model, [body.text] if isinstance(body.text, str) else body.text
    model.check_limits("text", texts=len(given))
    if (window := body.window or model.window) > model.context:
        raise ApiError(f"`window` is over the context of {model.context}. Lower it.", param="window")
    try:
        stride = window_stride(window, body.stride)
    except UserError as error:
        raise ApiError(str(error), param="stride") from error
    texts = await model.encode(given, "text")
    for index, ids in enumerate(texts):
        if len(ids) < 2:
            raise ApiError(f"Text {index} has {len(ids)} token(s). Give at least 2.", param="text")
    # Each window after the first reads its overlap again.
    repeats = sum(math.ceil(max(0, len(ids) - window) / stride) for ids in texts)
    model.check_limits("text", tokens=sum(map(len, texts)) + repeats * (window - stride))
    logprobs = await _logprobs(call, texts, window, stride)
    results = [_summary(scores) for scores in logprobs]
    if body.details:
        for result, pieces, scores in zip(results, await model.pieces(texts), logprobs, strict=True):
            result |= {"pieces": pieces, "logprobs": [None, *scores]}
    return JSONResponse(
        _summary([score for scores in logprobs for score in scores])
        | {"results": results, "system_fingerprint": model.weights}
    )
