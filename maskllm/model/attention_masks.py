"""An attention mask in two numbers a token. Whole, that of one window of 16,384 tokens takes 268 MB."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class VisibleSpans:
    """A mask in which each token sees one run of tokens, as with packed examples and sliding windows."""

    bounds: Tensor  # [2, batch, 1, tokens, 1]: the first place that a token sees, and the one after its last
    dtype: torch.dtype  # bool, or that of a mask that is added to the scores

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.bounds.shape[1:-1], self.bounds.shape[-2]])

    def mask(self, device: torch.device) -> Tensor:
        first, stop = self.bounds.to(device, non_blocking=device.type == "cuda")
        places = torch.arange(first.shape[-2], dtype=first.dtype, device=device)
        seen: Tensor = (places >= first).logical_and_(places < stop)
        if self.dtype == torch.bool:
            return seen
        return torch.full_like(seen, torch.finfo(self.dtype).min, dtype=self.dtype).masked_fill_(seen, 0)


def as_spans(value: Any) -> Any:
    """Whatever spans would not give back exactly stays as it is."""
    if not isinstance(value, Tensor) or value.shape[1:] != (1, *value.shape[-1:] * 2):
        return value
    if value.dtype != torch.bool and not value.is_floating_point():
        return value
    seen = (value if value.dtype == torch.bool else value == 0).view(torch.uint8)
    (sees_any, first), from_end = seen.max(-1, keepdim=True), seen.flip(-1).max(-1, keepdim=True).indices
    spans = VisibleSpans(torch.stack([first, sees_any * (seen.shape[-1] - from_end)]).int(), value.dtype)
    return spans if torch.equal(spans.mask(value.device), value) else value
