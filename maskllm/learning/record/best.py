"""The best mask so far on validation, and the weights that go with it. They wait in host memory."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from maskllm.learning.optim.mask_optimizer import FlatOptimizer
from maskllm.learning.prior import Prior
from maskllm.learning.trainer import Trainer
from maskllm.masks import Mask


class Best:
    """It starts as the prior, so a run never returns anything worse."""

    def __init__(self, trainer: Trainer, prior: Prior, model_name: str) -> None:
        self.trainer, self._model_name = trainer, model_name
        fixed = trainer.recipe.name == "fixed"
        self._method = f"{prior.mask.method}, then trained weights" if fixed else "learned"
        self.choices = trainer.flat.choices_of(prior.mask)
        if trainer.optimizer.updates and prior.weights:
            trainer.flat.replace_kept(trainer.optimizer.values, self.choices, prior.weights)
        if trainer.embeddings:
            trainer.embeddings.take(prior.weights)
        self.weights = {o: o.values.to("cpu", _dtype(o), copy=True) for o in trainer.optimizers if o.updates}

    def update(self, choices: Tensor) -> None:
        """Pruned weights are zeros here, which take next to no room in a checkpoint."""
        self.choices.copy_(choices)
        for optimizer, values in self.weights.items():
            if optimizer is not self.trainer.optimizer:
                values.copy_(optimizer.values)
                continue
            pruned = ~optimizer.flat.pattern.table().to(device := optimizer.values.device)
            for out, part, chosen in optimizer.flat.chunks(values, optimizer.values, choices):
                out.copy_(part.to(out.dtype).masked_fill(pruned[chosen.to(device).int()], 0))

    def gather(self) -> Callable[[], Prior]:
        """Every worker calls this. On the first, the result then builds the whole mask, in any thread."""
        trainer, flat = self.trainer, self.trainer.flat
        format, dtype = trainer.rounding.format, trainer.plan.dtype
        rounded = {weight.layer.name for weight in trainer.rounding.weights}
        weights = {
            weight.layer.name: weight.shaped(values, weight.shape).to(
                dtype if weight.layer.name in rounded else weight.original.dtype
            )
            for optimizer, owned in self.weights.items()
            for weight, values in optimizer.flat.gather(owned)
        }
        chosen = list(flat.gather(self.choices))

        def build() -> Prior:
            mask, table = Mask(flat.pattern, self._method, self._model_name), flat.pattern.table()
            for weight, choices in chosen:
                name, turn = weight.layer.name, weight.layer.inputs_last
                keep = weight.shaped(table.index_select(0, choices.int()), weight.shape)
                if name in rounded:  # the very values that were validated
                    kept = weights.get(name, weight.original).to(dtype).masked_fill(~keep, 0)
                    weights[name] = turn(format.round(turn(kept))).to(weight.original.dtype)
                mask.add(weight.layer, keep, weights.get(name, weight.original))
            mask.weights_changed = bool(weights)
            return Prior(mask, weights)

        return build


def _dtype(optimizer: FlatOptimizer) -> torch.dtype:
    """The narrowest that rounds to the computing dtype and to the stored ones as float32 would."""
    stored = (weight.original.dtype for weight in optimizer.flat.weights)
    return reduce(torch.promote_types, stored, optimizer.flat.frozen.dtype)
