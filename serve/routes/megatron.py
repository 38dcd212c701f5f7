"""PUT /api: the text generation protocol of Megatron-LM."""

import asyncio
from typing import Self

from fastapi import Response
from fastapi.responses import JSONResponse
from pydantic import Field, model_validator

from serve.beam import beam_search
from serve.engines.base import MAX_SEED, Sampling
from serve.errors import ApiError, unsupported
from serve.generation import Call, collect
from serve.model import ServedModel
from serve.routes.common import Body, CurrentCall, Items, Json
from serve.routes.openai import MAX_LOGPROBS

_BEAM_FIELDS = {"stop_token", "length_penalty"}
_COMMON_FIELDS = {"prompts", "tokens_to_generate", "add_BOS", "no_log", "beam_width"}
_NOT_ON_VLLM = ("top_p_decay", "top_p_bound", "prevent_newline_after_colon")
_RETIRED = {"max_len": "tokens_to_generate", "sentences": "prompts"}


class MegatronBody(Body):
    prompts: Items[str] = Field(min_length=1, examples=[["Once upon a time"]])
    tokens_to_generate: int = Field(64, ge=0)
    temperature: float = Field(1.0, gt=0, le=100)
    top_k: int = Field(0, ge=0, le=1000)
    top_p: float = Field(0.0, ge=0, le=1)
    top_p_decay: float = Field(0.0, ge=0, le=1)
    top_p_bound: float = Field(0.0, ge=0, le=1)
    logprobs: bool = False
    add_BOS: bool = False
    no_log: bool = Field(False, description="Prompts are never logged.")
    stop_on_eol: bool = False
    stop_on_double_eol: bool = False
    prevent_newline_after_colon: bool = False
    random_seed: int | None = Field(None, ge=0, le=MAX_SEED)
    beam_width: int | None = Field(None, ge=1, le=MAX_LOGPROBS // 2)
    stop_token: int | None = Field(None, description="Default: the model's own end of text.")
    length_penalty: float = Field(1.0, ge=-10, le=10)

    @model_validator(mode="before")
    @classmethod
    def _refuse_retired(cls, given: Json) -> Json:
        for old in _RETIRED.keys() & given.keys():
            raise ValueError(f"`{old}` is no longer used. Use `{_RETIRED[old]}`")
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        used = set(self.model_dump(exclude_defaults=True)) - _COMMON_FIELDS
        unused = used - _BEAM_FIELDS if self.beam_width else used & _BEAM_FIELDS
        idle = ", ".join(f"`{name}`" for name in sorted(unused))
        for broken, message in (
            (idle, f"{idle} would have no effect {'with' if self.beam_width else 'without'} `beam_width`"),
            (self.beam_width and len(self.prompts) > 1, "`beam_width` takes one prompt"),
            (not (self.tokens_to_generate or self.logprobs), "`tokens_to_generate` of 0 needs `logprobs`"),
            (self.top_k and self.top_p, "`top_k` and `top_p` cannot both be on"),
            (self.top_p_decay and not self.top_p, "`top_p_decay` needs `top_p`"),
            (self.top_p_bound > self.top_p, "`top_p_bound` needs a `top_p` at least as large"),
            (not all(self.prompts) and not self.add_BOS, "An empty string in `prompts` needs `add_BOS`"),
        ):
            if broken:
                raise ValueError(message)
        return self


def _with_bos(model: ServedModel, prompts: list[list[int]]) -> list[list[int]]:
    known = [id for id in (model.tokenizer.bos_token_id, model.tokenizer.eos_token_id) if id is not None]
    if not known:
        raise ApiError("`add_BOS` needs a tokenizer that has a BOS or EOS token.")
    return [ids if ids[:1] == known[:1] else known[:1] + ids for ids in prompts]


async def _beams(call: Call, body: MegatronBody, prompt: list[int], width: int) -> Json:
    model, vocabulary = call.model, call.model.vocabulary
    stop_ids = model.end_tokens if body.stop_token is None else frozenset([body.stop_token])
    model.check_ids(stop_ids, "stop_token")
    # Every step sends each beam whole.
    steps = body.tokens_to_generate
    model.check_limits("beam_width", tokens=width * steps * (len(prompt) + steps // 2))
    beams = await beam_search(call, prompt, width, steps, stop_ids, body.length_penalty)
    segments = [vocabulary.pieces(ids, after=prompt) for _, ids in beams]
    return {
        "text": [body.prompts[0] + "".join(pieces) for pieces in segments],
        "segments": [vocabulary.pieces(prompt) + pieces for pieces in segments],
        "scores": [score for score, _ in beams],
    }


async def _samples(call: Call, body: MegatronBody, prompts: list[list[int]]) -> Json:
    model, vocabulary = call.model, call.model.vocabulary
    banned = None
    if body.prevent_newline_after_colon:
        banned = await asyncio.to_thread(lambda: vocabulary.colons_and_newlines)
    sampling = Sampling(
        max_tokens=body.tokens_to_generate,
        stop_ids=model.end_tokens,
        temperature=body.temperature,
        top_k=min(body.top_k, model.vocabulary_size),
        top_p=body.top_p or 1.0,
        top_p_decay=body.top_p_decay,
        top_p_bound=body.top_p_bound,
        logprobs=0 if body.logprobs else None,
        score_prompt=body.logprobs,
        banned_after=banned,
    )
    stops = ["\n"] * body.stop_on_eol + ["\n\n"] * body.stop_on_double_eol
    streams = [call.chunks(ids, sampling.seeded(body.random_seed, i), stops) for i, ids in enumerate(prompts)]
    wholes = await collect(streams)
    before = await model.pieces(prompts)
    return {
        "text": [text + "".join(whole.pieces) for text, whole in zip(body.prompts, wholes, strict=True)],
        "segments": [pieces + whole.pieces for pieces, whole in zip(before, wholes, strict=True)],
        "logprobs": [[t.logprob for t in w.prompt + w.tokens] for w in wholes] if body.logprobs else None,
    }


async def generate(body: MegatronBody, call: CurrentCall) -> Response:
    model = call.model
    for name in _NOT_ON_VLLM:
        if getattr(body, name) and model.engine.name == "vllm":
            raise unsupported(name)
    model.check_limits("prompts", texts=len(body.prompts))
    prompts = await model.encode_prompts(body.prompts, "prompts")
    if body.add_BOS:
        prompts = _with_bos(model, prompts)
    if (room := min(model.rooms(prompts, body.tokens_to_generate, 1, "prompts"))) < body.tokens_to_generate:
        raise ApiError(f"The context (--max-context) has room for {room} of `tokens_to_generate`. Lower it.")
    width = body.beam_width
    reply = await (_beams(call, body, prompts[0], width) if width else _samples(call, body, prompts))
    return JSONResponse(reply | {"system_fingerprint": model.weights})
