"""Small mask-learning runs."""

import copy
import json
from contextlib import ExitStack
from functools import cache

import torch
from safetensors.torch import load_file

from maskllm.config.learn import LearnOptions
from maskllm.data import Splits, token_samples
from maskllm.io.storage import Location
from maskllm.learning import Prior, learn
from maskllm.learning.optim.initial_logits import StartingPoint
from maskllm.learning.plan import learnable, make_plan
from maskllm.learning.trainer import Trainer
from maskllm.masks import Mask
from maskllm.model.layers import select_layers
from maskllm.model.patterns import Pattern
from support.models import english, tiny_model, tiny_tokenizer


@cache
def english_splits(seq_len=32, seed=0):
    ids = torch.tensor(tiny_tokenizer()(english()[:30_000]).input_ids)
    held = 8 * seq_len
    train = token_samples(ids[2 * held :], seq_len, seed)
    return Splits(train, token_samples(ids[:held], seq_len), token_samples(ids[held : 2 * held], seq_len))


def write_pairs(path):
    """Four words, and the next one as their answer."""
    words = english().split()
    records = ({"prompt": " ".join(words[n : n + 4]), "completion": words[n + 4]} for n in range(0, 900, 5))
    path.write_text("\n".join(map(json.dumps, records)))
    return path


def trained_model(steps=120):
    """A tiny Llama that knows a little English, so that a mask has something to ruin."""
    return copy.deepcopy(_trained_model(steps))


@cache
def _trained_model(steps):
    model, train = tiny_model().requires_grad_(), english_splits().train
    adam = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(steps):
        ids = train.batch(8 * step, 8).input_ids
        model(ids, labels=ids).loss.backward()
        adam.step()
        adam.zero_grad()
    return model.requires_grad_(False)


def fixture_run(folder, options, **keywords):
    """The run that the stored checkpoints are from. No random generator of a library has a say in it."""
    model = tiny_model(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    for index, weight in enumerate(model.parameters()):
        weight.copy_((torch.arange(weight.numel()) * (37 + index) % 101 - 50).view_as(weight) / 128)
    samples = token_samples(torch.arange(512) * 7 % 500, 16, 0)
    held_out = token_samples(torch.arange(64), 16)
    splits = Splits(samples, held_out, held_out)
    return learn(model, splits, magnitude_prior(model), options, checkpoints=Location(folder), **keywords)


def magnitude_mask(model, pattern="2:4", smallest=False, keep_dense=()):
    pattern = Pattern.parse(pattern)
    mask = Mask(pattern, "magnitude", "tiny")
    for layer in select_layers(model, pattern, keep_dense).pruned:
        sizes = layer.inputs_last(layer.weight.detach().abs())
        mask.add(layer, layer.inputs_last(pattern.top(-sizes if smallest else sizes)))
    return mask


def magnitude_prior(model, *arguments, **keywords):
    return Prior(magnitude_mask(model, *arguments, **keywords))


def start_trainer(model, splits, device="cpu", **settings):
    """A trainer on a copy of the model, at its magnitude prior."""
    model, options = copy.deepcopy(model), LearnOptions(**settings)
    prior, layers = magnitude_mask(model, options.pattern), learnable(model, options).pruned
    plan = make_plan(model, layers, options, splits.train.seq_len, 1e12 if device == "cuda" else None)
    example = splits.train.batch(0, options.batch_size)
    trainer = Trainer(model, layers, options, plan, torch.device(device), example, ExitStack())
    trainer.optimizer.start_from(StartingPoint(trainer.flat.choices_of(prior), {}, firm=False))
    return trainer


def stop_after(steps):
    calls = iter(range(1, 10**6))
    return lambda: next(calls) == steps


def state_of(folder, step):
    return load_file(folder / f"step-{step:08}" / "rank-00000-of-00001.safetensors")


def run_steps(trainer, splits, steps):
    size = trainer.options.batch_size
    for step in range(steps):
        trainer.step(step, splits.train.batch(step * size, size))


def by_name(trainer, tensor):
    return {weight.layer.name: values for weight, values in trainer.flat.gather(tensor)}
