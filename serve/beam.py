"""Beam search, on any engine: each step asks for the likeliest next tokens of every beam."""

from typing import NamedTuple

from serve.engines.base import Sampling
from serve.generation import Call, interleave


class Beam(NamedTuple):
    logprob: float
    ids: list[int]


async def beam_search(
    call: Call,
    prompt: list[int],
    width: int,
    max_tokens: int,
    stop_ids: frozenset[int],
    length_penalty: float,
) -> list[tuple[float, list[int]]]:
    """The best `width` continuations, best first, each with its log-probability over length^penalty."""
    # Twice the width, so that enough candidates go on however many of them end.
    sampling = Sampling(max_tokens=1, temperature=0, logprobs=2 * width)
    beams, ended = [Beam(0.0, [])], list[Beam]()

    def score(beam: Beam) -> float:
        return beam.logprob / float(len(beam.ids) ** length_penalty)

    for _ in range(max_tokens):
        candidates = []
        async for index, step in interleave([call.steps(prompt + beam.ids, sampling) for beam in beams]):
            before = beams[index]
            candidates += [Beam(before.logprob + p, [*before.ids, id]) for id, p in step.tokens[0].top]
        candidates.sort(reverse=True)
        ended += [beam for beam in candidates[:width] if beam.ids[-1] in stop_ids]
        ended = sorted(ended, key=score, reverse=True)[:width]
        beams = [beam for beam in candidates if beam.ids[-1] not in stop_ids][:width]
        if not beams or (len(ended) == width and score(ended[-1]) >= score(beams[0])):
            break
    else:
        ended += beams
    return sorted(((score(beam), beam.ids) for beam in ended), reverse=True)[:width]
