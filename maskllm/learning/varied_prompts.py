"""Fresh prompts for a run that repeats its text: some tokens are swapped for similar ones.

The teacher gives the targets for any text, so a varied prompt needs no new label.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskllm.data import IGNORED, Samples
from maskllm.data.samples.base import Derived, Row
from maskllm.data.tokens.corpus import Ids

NEIGHBOURS = 8  # that a token may be swapped for; so few that a digit stays a digit
SURVEYED = 4096  # windows. A token that none of their prompts has is never swapped
_GRID, _AT_ONCE = 1024, 512


class VariedPrompts(Derived):
    """The first reading is unchanged. From then on, each token of a prompt has this `chance` of a swap.

    A swap holds for its whole example, so an answer that quotes its prompt still does. The more prompts have
    a token, the lower its chance: the template and the system prompt stay.
    """

    endless = True

    def __init__(self, samples: Samples, embeddings: Tensor, chance: float, seed: int) -> None:
        super().__init__([samples], "varied", chance, seed)
        self._seed = seed
        rows = map(samples.row, range(min(len(samples), SURVEYED)))
        prompts = [_prompt_tokens(*example) for row in rows for example in row.segments()]
        shares = np.bincount(np.concatenate(prompts), minlength=len(embeddings)) / len(prompts)
        self._chances = chance * (1 - shares) * (shares > 0)
        swapped, fixed = np.flatnonzero(self._chances), np.flatnonzero(shares == 1)
        self._neighbours = np.zeros((len(embeddings), NEIGHBOURS), np.int64)
        self._neighbours[swapped] = nearest_tokens(embeddings, swapped.tolist(), fixed.tolist())

    def row(self, position: int) -> Row:
        row = super().row(position)
        if position < len(self):
            return row
        draws, ids = np.random.default_rng([self._seed, position]), row.input_ids.copy()
        for own, labels in row._replace(input_ids=ids).all_segments():
            tokens = _prompt_tokens(own, labels)
            tokens = tokens[draws.random(len(tokens)) < self._chances[tokens]]
            others = self._neighbours[tokens, draws.integers(NEIGHBOURS, size=len(tokens))]
            places, which = np.nonzero(own[:, None] == tokens)
            own[places] = others[which]
        return row._replace(input_ids=ids, labels=np.where(row.labels == IGNORED, IGNORED, ids))


def _prompt_tokens(ids: Ids, labels: Ids) -> Ids:
    return np.unique(ids[labels == IGNORED])


@torch.no_grad()
def nearest_tokens(embeddings: Tensor, tokens: Sequence[int], never: Sequence[int]) -> Tensor:
    """For each of `tokens`, the others whose embeddings have the highest cosine with its own."""
    centre = embeddings.mean(0, dtype=torch.float64).float()
    # Sums of small whole numbers are exact, so every worker finds the same tokens.
    points = (F.normalize(embeddings.float() - centre) * _GRID).round_()
    found = []
    for part in torch.tensor(tokens, dtype=torch.long, device=points.device).split(_AT_ONCE):
        cosines = (points[part] @ points.T).scatter_(1, part[:, None], -torch.inf)
        cosines[:, never] = -torch.inf
        found.append(cosines.topk(NEIGHBOURS).indices.cpu())
    return torch.cat(found)
