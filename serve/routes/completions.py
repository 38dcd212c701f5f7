"""POST /v1/completions"""

import itertools
from typing import Annotated, Self

from fastapi import Response
from pydantic import Field, model_validator

from serve.engines.base import Token
from serve.errors import ApiError
from serve.generation import TextDelta
from serve.routes.common import CurrentCall, Items, Json, must_be
from serve.routes.openai import MAX_LOGPROBS, SamplingBody, reply
from serve.text import Vocabulary


class CompletionBody(SamplingBody):
    prompt: Annotated[
        str | Items[str] | Items[int] | Items[Items[int]],
        must_be("a string, a list of token ids, or a list of either"),
    ] = Field(examples=["Once upon a time"])
    max_tokens: int = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    echo: bool = False

    @model_validator(mode="after")
    def _check_completion(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("`max_tokens` of 0 needs `echo`")
        return self

    @property
    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        several: list[str | list[int]] = [item for item in self.prompt if not isinstance(item, int)]
        return several or [[item for item in self.prompt if isinstance(item, int)]]


class _Choice:
    """Writes one choice's chunks, the first of which carries the echo."""

    def __init__(
        self, vocabulary: Vocabulary, body: CompletionBody, given: str | list[int], ids: list[int]
    ) -> None:
        self._vocabulary, self._body, self._given, self._ids = vocabulary, body, given, ids
        self._echo, self._offset = body.echo, 0

    def render(self, chunk: TextDelta) -> Json:
        text, tokens, pieces = chunk.text, chunk.tokens, chunk.pieces
        echo, self._echo = self._echo, False
        if echo:
            echoed = self._vocabulary.pieces(self._ids)
            text = (self._given if isinstance(self._given, str) else "".join(echoed)) + text
            tokens, pieces = [Token(self._ids[0]), *chunk.prompt, *tokens], echoed + pieces
        if self._body.logprobs is None:
            return {"text": text, "logprobs": None}
        *offsets, self._offset = itertools.accumulate(map(len, pieces), initial=self._offset)
        logprobs: Json = {
            "tokens": [self._vocabulary.label(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [self._alternatives(token) for token in tokens],
            "text_offset": offsets,
        }
        if echo:  # nothing predicts the first token
            logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        return {"text": text, "logprobs": logprobs}

    def _alternatives(self, token: Token) -> dict[str, float]:
        found: dict[str, float] = {}
        for id, logprob in (*token.top, (token.id, token.logprob)):
            found.setdefault(self._vocabulary.label(id), logprob)  # of tokens that read alike, the likeliest
        return found


async def completions(body: CompletionBody, call: CurrentCall) -> Response:
    model, given = call.model, body.prompts
    body.check(model)
    model.check_limits("prompt", texts=len(given) * body.n)
    if not all(given):
        raise ApiError("`prompt` is empty. Give each prompt some text or token ids.", param="prompt")
    prompts = await model.encode_prompts(given, "prompt")
    sampling = body.sampling(model, body.max_tokens, body.logprobs, body.echo and body.logprobs is not None)
    choices = [
        _Choice(model.vocabulary, body, text, ids)
        for text, ids in zip(given, prompts, strict=True)
        for _ in range(body.n)
    ]
    return await reply(call, body, prompts, sampling, "text_completion", lambda i, t: choices[i].render(t))
