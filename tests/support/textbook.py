"""Mask learning as the paper writes it: a parametrization under plain autograd, and torch's own AdamW.

It shares only the noise with the code under test.
"""

import copy
import itertools
import math
import zlib

import torch
import torch.nn.functional as F
from torch.nn.utils import parametrize
from transformers.pytorch_utils import Conv1D

from maskllm.kernels.mask_step.noise import philox


def gumbel(seed, name, draw, groups, count):
    index, words = torch.arange(groups), []
    for call in range(math.ceil(count / 8)):
        counter = [torch.full_like(index, value) for value in (zlib.crc32(name.encode()) >> 1, draw, call)]
        words += philox((seed, 0), index, *counter)
    halves = torch.stack([half for word in words for half in (word % 65536, word // 65536)], 1)
    return -(-((halves[:, :count] + 0.5) / 65536).log()).log()


class Masked(torch.nn.Module):
    def __init__(self, logits, transposed, kept, group, per_weight):
        super().__init__()
        self.logits, self.transposed, self.per_weight = (
            torch.nn.Parameter(logits.clone()),
            transposed,
            per_weight,
        )
        self.table = torch.tensor(
            [[i in c for i in range(group)] for c in itertools.combinations(range(group), kept)]
        ).float()
        self.scale = self.temperature = 1
        self.noise, self.hard = 0, False

    def forward(self, weight):
        logits = self.logits @ self.table.T if self.per_weight else self.logits
        choice = ((logits * self.scale + self.noise) / self.temperature).softmax(-1)
        if self.hard:
            choice = F.one_hot(choice.argmax(-1), len(self.table)) + (choice - choice.detach())
        mask = choice @ self.table
        return weight * (mask.view_as(weight.T).T if self.transposed else mask.view_as(weight))


def textbook_logits(model, start, batches, recipe, steps, pattern, rounds=1, seed=0):
    """The logits by weight name, after a step on each batch."""
    teacher, student, masks = model, copy.deepcopy(model), {}
    per_weight = recipe.state != "full"
    for name, logits in start.items():
        module = student.get_submodule(name.removesuffix(".weight"))
        masks[name] = (
            module,
            Masked(logits, isinstance(module, Conv1D), pattern.kept, pattern.group, per_weight),
        )
        parametrize.register_parametrization(module, "weight", masks[name][1])
    logits = [mask.logits for _, mask in masks.values()]
    adam = torch.optim.AdamW(logits, betas=(float(recipe.momentum), 0.95), eps=recipe.eps, weight_decay=0.1)
    means, squares = [0] * len(logits), [0] * len(logits)

    for step, batch in enumerate(batches):
        done = step / steps
        for index, ids in enumerate(batch.input_ids.chunk(rounds)):
            for name, (_, mask) in masks.items():
                mask.scale = (1 - done) * recipe.scale[0] + done * recipe.scale[1]
                mask.temperature = (1 - done) * recipe.temperature[0] + done * recipe.temperature[1]
                noise = gumbel(seed, name, step * rounds + index, len(mask.logits), len(mask.table))
                mask.noise, mask.hard = recipe.noise * noise, recipe.hard
            output = student(ids, labels=ids)
            loss = output.loss
            if recipe.loss == "distill":
                found, wanted = (
                    x[:, :-1].flatten(0, 1).log_softmax(-1) for x in (output.logits, teacher(ids).logits)
                )
                loss = F.kl_div(found, wanted, log_target=True, reduction="batchmean")
            kept = sum(module.weight.square().sum() for module, _ in masks.values())
            ((loss - recipe.regularizer * (1 - done) * kept) / rounds).backward()
        torch.nn.utils.clip_grad_norm_(logits, 1.0)
        rate = recipe.learning_rate * (0.1 + 0.9 * (1 + math.cos(math.pi * done)) / 2)
        if per_weight:
            for i, z in enumerate(logits):
                squares[i] = 0.95 * squares[i] + 0.05 * z.grad.square().mean(1, keepdim=True)
                spread = (squares[i] / (1 - 0.95 ** (step + 1))).sqrt() + recipe.eps
                means[i] = recipe.momentum * means[i] + (1 - recipe.momentum) * z.grad
                z.data = z.data * (1 - 0.1 * rate) - rate * means[i] / spread
        else:
            adam.param_groups[0]["lr"] = rate
            adam.step()
        adam.zero_grad()
    return {name: mask.logits.detach() for name, (_, mask) in masks.items()}
