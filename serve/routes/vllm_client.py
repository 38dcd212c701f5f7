"""The engine as vLLM's handler of one request sees it: its work is counted, and held to our limits."""

import math
import time
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from typing import Any

from vllm.sampling_params import RequestOutputKind

from serve.errors import ApiError, engine_down, not_finite
from serve.generation import Call
from serve.routes.common import Json

_LENGTHS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
# An event for every token fills the replica's core, and new requests then wait. So after an event, a stream
# joins its tokens into one for this long for each sequence in the engine. Its first and last never wait.
_PAUSE_SECONDS = 2e-4


class MeteredClient:
    def __init__(self, llm: Any, call: Call, fields: Json, reading: ExitStack) -> None:
        """`reading` is closed once the request's text has been tokenised."""
        self._llm, self._call, self._reading = llm, call, reading
        self._param = next((name for name in ("messages", "input") if name in fields), "prompt")
        self._open_ended = self._param != "prompt" and fields.keys().isdisjoint(_LENGTHS)
        self._failure: ApiError | None = None
        self.tokens = 0  # read and asked for

    def __getattr__(self, name: str) -> Any:
        return getattr(self._llm, name)

    def generate(self, prompt: Any, params: Any, *more: Any, **named: Any) -> AsyncGenerator[Any]:
        self._reading.close()
        model, length = self._call.model, len(prompt.get("prompt_token_ids") or ())
        if self._open_ended:
            room = model.options.max_request_tokens // params.n - length
            params.max_tokens = max(1, min(params.max_tokens, room))
        self.tokens += params.n * (length + params.max_tokens)
        model.check_limits(self._param, tokens=self.tokens)
        if not params.ignore_eos:  # vLLM knows only the ends that the model's files name
            params.update_from_generation_config(
                {"eos_token_id": model.end_tokens}, model.tokenizer.eos_token_id
            )
            if self._param != "prompt" and (words := model.end_words):
                params.stop = [*params.stop, words]
                params.output_text_buffer_length = max(params.output_text_buffer_length, len(words) - 1)
        streamed = params.output_kind == RequestOutputKind.DELTA
        if not streamed:  # so that the metrics see the first token
            params.output_kind = RequestOutputKind.CUMULATIVE
        return self._counted(self._llm.generate(prompt, params, *more, **named), length * params.n, streamed)

    def refusal(self, error: Json) -> ApiError:
        """One of vLLM's error replies, in our shape."""
        if self._llm.errored:
            return engine_down()
        return self._failure or ApiError(error["message"], error["code"], error.get("param"))

    async def _counted(
        self, outputs: AsyncGenerator[Any], unread: int, streamed: bool
    ) -> AsyncGenerator[Any]:
        latest: dict[int, Any] = {}  # by choice
        counted, due, scores = 0, 0.0, None
        held: Any = None
        async with aclosing(outputs):
            async for output in outputs:
                latest |= {choice.index: choice for choice in output.outputs}
                tokens = sum(len(x.token_ids) for x in (output.outputs if streamed else latest.values()))
                self._call.meter.count(unread, tokens - counted)
                unread, counted = 0, 0 if streamed else tokens
                if streamed:
                    # Each choice echoes the prompt, whose scores vLLM drops when it merges choices' outputs.
                    output.prompt_logprobs = scores = self._checked(output).prompt_logprobs or scores
                    if held:
                        held.add(output, aggregate=True)
                    held = held or output
                    if output.finished or time.monotonic() >= due:
                        due = time.monotonic() + _PAUSE_SECONDS * self._llm.get_num_unfinished_requests()
                        ready, held = held, None
                        yield ready
                elif output.finished:
                    output.outputs = [latest[index] for index in sorted(latest)]
                    yield self._checked(output)

    def _checked(self, output: Any) -> Any:
        scores = (entry.logprob for place in output.prompt_logprobs or () for entry in (place or {}).values())
        if any(choice.finish_reason == "abort" for choice in output.outputs):
            self._failure = engine_down()
        elif any(map(math.isnan, [*scores, *(choice.cumulative_logprob or 0 for choice in output.outputs)])):
            self._failure = not_finite()
        if self._failure:
            raise self._failure
        return output
