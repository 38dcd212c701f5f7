"""Timing vLLM under a steady load: each request that ends is replaced at once."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple
from uuid import uuid4

REPEATS, LONG_SECONDS = 3, 20  # one pause can spoil a short timing, and hardly moves a long one


class TimedRequest(NamedTuple):
    prompt: Sequence[int]
    reply_tokens: int


def tokens_per_second(
    llm: Any,
    requests: Sequence[TimedRequest],
    batch: int,
    ends: int,
    staggered: bool = True,
    least_seconds: float = 0,
) -> float:
    """Reply tokens, with `batch` requests running, from when all have begun until `ends` more have ended.

    If `staggered`, the first requests join part of the way through their replies, so that prompts arrive
    evenly and not in waves. The requests are repeated if they are too few.
    """
    engine, waiting = llm.llm_engine, _endless(requests)
    running: set[str] = set()

    def add(name: str, salt: str, request: TimedRequest, done: float = 0) -> None:
        import vllm
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind

        written = list(islice(cycle(request.prompt), int(done * request.reply_tokens)))
        settings = vllm.SamplingParams(
            temperature=0,
            max_tokens=request.reply_tokens - len(written),
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        engine.add_request(name, tokens_input([*request.prompt, *written], cache_salt=salt), settings)
        running.add(name)

    def step() -> list[Any]:
        outputs: list[Any] = engine.step()
        for output in outputs:
            if output.finished:
                running.remove(output.request_id)
                add(*next(waiting))
        return outputs

    for place in range(batch):
        add(*next(waiting), done=staggered * place / batch)
    unread = set(running)
    while unread:
        unread -= {output.request_id for output in step()}
    start, tokens = time.perf_counter(), 0
    while ends > 0 or time.perf_counter() - start < least_seconds:
        outputs = step()
        tokens += sum(len(output.outputs[0].token_ids) for output in outputs)
        ends -= sum(output.finished for output in outputs)
    seconds = time.perf_counter() - start
    engine.abort_request(list(running))
    return tokens / seconds


def repeated(timing: Callable[[], float]) -> list[float]:
    """Their median is the figure to quote, and their range says how far to trust it."""
    start, rates = time.perf_counter(), [timing()]
    if time.perf_counter() - start < LONG_SECONDS:
        rates += [timing() for _ in range(REPEATS - 1)]
    return rates


def _endless(requests: Sequence[TimedRequest]) -> Iterator[tuple[str, str, TimedRequest]]:
    """Each with a name, and a salt that keeps the prefix cache from knowing it from an earlier round."""
    while True:
        salt = uuid4().hex
        yield from ((f"{salt}-{number}", salt, request) for number, request in enumerate(requests))
