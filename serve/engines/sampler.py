"""Choosing and scoring tokens, for the transformers engine."""

import secrets
from collections import Counter

import torch
from torch import Tensor

from serve.engines.base import Sampling, Token
from serve.errors import not_finite

_GREEDY_BELOW = 1e-5
_SCORE_ROWS = 256  # bounds the float32 copy of the logits


def score(logits: Tensor, ids: list[int], count: int) -> list[Token]:
    """Each id under its row of `logits` [len(ids), vocabulary], with the `count` likeliest tokens."""
    tokens = []
    for start in range(0, len(ids), _SCORE_ROWS):
        chosen = ids[start : start + _SCORE_ROWS]
        logprobs = logits[start : start + _SCORE_ROWS].float().log_softmax(-1)
        own = logprobs[range(len(chosen)), chosen].tolist()
        top = logprobs.topk(min(count, logprobs.shape[-1]))
        for id, logprob, others, values in zip(
            chosen, own, top.indices.tolist(), top.values.tolist(), strict=True
        ):
            tokens.append(Token.scored(id, logprob, zip(others, values, strict=True)))
    return tokens


class Sampler:
    """Picks one sequence's tokens. It has its own generator, so a seed means the same in any batch."""

    def __init__(self, sampling: Sampling, device: torch.device) -> None:
        self._sampling, self._top_p = sampling, sampling.top_p
        self._counts: Counter[int] = Counter()
        seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
        self._generator = torch.Generator(device).manual_seed(seed)

    def pick(self, logits: Tensor, ids: list[int]) -> Token:
        """`ids` are the prompt and the reply so far."""
        sampling = self._sampling
        if not logits.max().isfinite():
            raise not_finite()
        adjusted = self._adjust(logits.to(torch.float32, copy=True), ids)
        id = int(adjusted.argmax()) if sampling.temperature < _GREEDY_BELOW else self._draw(adjusted)
        self._counts[id] += 1
        if sampling.top_p_decay:
            self._top_p = max(self._top_p * sampling.top_p_decay, sampling.top_p_bound)
        return Token(id) if sampling.logprobs is None else score(logits[None], [id], sampling.logprobs)[0]

    def _adjust(self, logits: Tensor, ids: list[int]) -> Tensor:
        sampling = self._sampling
        if sampling.logit_bias:
            logits[list(sampling.logit_bias)] += logits.new_tensor(list(sampling.logit_bias.values()))
        if self._counts.total() < sampling.min_tokens:
            logits[list(sampling.stop_ids)] = -torch.inf
        if (penalty := sampling.repetition_penalty) != 1:
            seen = logits[ids]
            logits[ids] = torch.where(seen > 0, seen / penalty, seen * penalty)
        if self._counts and (sampling.presence_penalty or sampling.frequency_penalty):
            counts = logits.new_tensor(list(self._counts.values()))
            logits[list(self._counts)] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if sampling.banned_after and ids[-1] in sampling.banned_after[0]:
            logits[list(sampling.banned_after[1])] = -torch.inf
        return logits

    def _draw(self, logits: Tensor) -> int:
        logits = (logits - logits.max()) / self._sampling.temperature
        logits = logits.masked_fill(logits.exp() < self._sampling.min_p, -torch.inf)
        if not self._sampling.top_k and self._top_p == 1:
            return int(torch.multinomial(logits.softmax(-1), 1, generator=self._generator))
        ranked, ids = logits.topk(min(self._sampling.top_k or len(logits), len(logits)))
        chances = ranked.softmax(-1)
        kept = 1 + int((chances.cumsum(-1) < self._top_p).sum())
        return int(ids[torch.multinomial(chances[:kept], 1, generator=self._generator)])
