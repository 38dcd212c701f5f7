"""--update-weights: the kept weights, the norms, the embeddings and the head."""

import copy
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from maskllm.config.learn import LearnOptions
from maskllm.evaluation.in_memory import perplexity
from maskllm.io.storage import Location
from maskllm.learning import as_begun, learn, stored_identity
from maskllm.learning.identity import changes, identity_of
from maskllm.learning.optim.embeddings import embedding_layers
from maskllm.masks.load import apply_with_weights
from support.learning import (
    by_name,
    english_splits,
    fixture_run,
    magnitude_mask,
    magnitude_prior,
    run_steps,
    start_trainer,
    state_of,
)
from support.models import tiny_model

FIXTURES = Path(__file__).parents[2] / "fixtures"
STORED_RUN = LearnOptions(steps=4, update_weights=True, prune_only=("down_proj",), device="cpu")


@pytest.mark.parametrize(("family", "tied"), [("llama", False), ("llama", True), ("gpt2", True)])
def test_all_weights_move_as_under_plain_autograd_with_an_untouched_teacher(family, tied):
    model, splits = tiny_model(family, tie_word_embeddings=tied, initializer_range=0.1), english_splits()
    rates = {"weight_learning_rate": 0.02, "embedding_learning_rate": 0.05}  # a changed teacher would show
    trainer = start_trainer(model, splits, recipe="fixed", update_weights=True, steps=10**6, **rates)
    run_steps(trainer, splits, 3)

    mask, student = magnitude_mask(model), copy.deepcopy(model).requires_grad_()
    weights = dict(student.named_parameters())
    pruned = {name: weights[name] for name in mask.names}
    dense = {
        name: w
        for name, w in weights.items()
        if name not in mask and (w.ndim == 2 or "norm" in name or "ln_" in name)
    }
    sizes = {name: 0.02 * w.detach().square().mean().sqrt() for name, w in pruned.items()}
    sizes |= {name: 0.05 * w.detach().square().mean(-1, keepdim=True).sqrt() for name, w in dense.items()}
    adam = torch.optim.Adam([weights[name] for name in sizes], 1, betas=(0.9, 0.95))
    for step in range(3):
        ids = splits.train.batch(4 * step, 4).input_ids
        logits = torch.func.functional_call(student, {n: w * mask[n] for n, w in pruned.items()}, ids).logits
        found, wanted = (x[:, :-1].flatten(0, 1).log_softmax(-1) for x in (logits, model(ids).logits))
        F.kl_div(found, wanted, log_target=True, reduction="batchmean").backward()
        for group in (pruned, dense):
            torch.nn.utils.clip_grad_norm_(group.values(), 1.0)
        before = {name: weights[name].detach().clone() for name in sizes}
        adam.step()
        adam.zero_grad()
        for name, size in sizes.items():
            weights[name].data = before[name] + (weights[name].data - before[name]) * size

    trained = {
        weight.layer.name: weight.shaped(values, weight.shape)
        for optimizer in trainer.optimizers
        for weight, values in optimizer.flat.gather(optimizer.values)
    }
    assert trained.keys() == sizes.keys()
    for name, found in trained.items():
        moved = (weights[name] - model.get_parameter(name)).norm()
        assert (found - weights[name]).norm() <= 1e-3 * moved, name


@pytest.mark.parametrize("rounds", [1, 2])
def test_a_weight_gets_the_gradient_of_its_share_in_the_soft_mask(rounds):
    model, splits = tiny_model(initializer_range=0.1), english_splits()
    settings = {"loss": "next-token", "scale": (30, 30), "fresh_noise": rounds > 1, "micro_batch": 2}
    trainer = start_trainer(model, splits, update_weights=True, state="lean-fp32", **settings)
    logits, table = by_name(trainer, trainer.optimizer.masks.logits), trainer.pattern.table().float()
    run_steps(trainer, splits, 1)

    weights = {name: model.get_parameter(name).clone().requires_grad_() for name in logits}
    masks = {name: (z @ table.T * 30 / 4).softmax(-1) @ table for name, z in logits.items()}
    ids, sparse = splits.train.batch(0, 4).input_ids, {n: w * masks[n].view_as(w) for n, w in weights.items()}
    torch.func.functional_call(model, sparse, (ids,), {"labels": ids}).loss.backward()
    for name, found in by_name(trainer, trainer.optimizer.updates.state.gradient).items():
        torch.testing.assert_close(found.view_as(weights[name]), weights[name].grad, rtol=1e-3, atol=1e-6)


def test_each_expert_has_rates_of_its_own():
    trainer = start_trainer(tiny_model("mixtral"), english_splits(), update_weights=True)
    updates, layers = trainer.optimizer.updates, [weight.layer for weight in trainer.flat.weights]
    inputs = {x.name: torch.rand(*x.weight.shape[:-2], x.inputs) + 1 for x in layers}
    updates.scale_by_inputs(inputs)
    before = updates.state.weights.clone()
    updates.state.gradient.fill_(1)
    updates.step(1, 1.0, torch.tensor(1.0))  # Adam's first step is as long as its rate

    moved = by_name(trainer, before - updates.state.weights)
    for weight in trainer.flat.weights:
        norms, size = inputs[weight.layer.name].unsqueeze(-2), weight.original.square().mean().sqrt()
        expected = (size * norms.median(-1, keepdim=True).values / norms).expand(weight.shape)
        torch.testing.assert_close(moved[weight.layer.name].view(weight.shape), expected, rtol=0.01, atol=0)


@pytest.mark.parametrize("family", ["gemma2", "opt", "gpt_neox", "bloom", "mixtral"])
def test_the_result_is_the_model_that_was_validated_in_other_families_too(family):
    model, splits = tiny_model(family), english_splits()
    options = LearnOptions(steps=2, update_weights=True, loss="next-token", weight_learning_rate=0.1)
    learned = learn(model, splits, magnitude_prior(model), options)
    embeddings = model.get_input_embeddings().weight.clone()
    apply_with_weights(model, learned.mask, learned.weights)
    assert not torch.equal(model.get_input_embeddings().weight, embeddings)
    assert perplexity(model, splits.validation).loss == pytest.approx(learned.best_loss, abs=1e-4)


def test_norms_inside_the_attention_stay_frozen():
    names = {layer.name.split(".")[-2] for layer in embedding_layers(tiny_model("qwen3"), 4)}
    assert names == {"lm_head", "embed_tokens", "norm", "input_layernorm", "post_attention_layernorm"}


def test_a_run_goes_on_from_the_embeddings_of_its_prior():
    model, splits = tiny_model(), english_splits()
    prior = replace(magnitude_prior(model), weights={n: 1.5 * w for n, w in model.named_parameters()})
    still = LearnOptions(steps=1, update_weights=True, weight_learning_rate=1e-12)
    learned = learn(model, splits, prior, still)
    for name in ("model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"):
        torch.testing.assert_close(learned.weights[name], prior.weights[name])


@pytest.mark.parametrize("version", ["v2-weights", "v3", "v4"])
def test_a_stored_checkpoint_ends_as_it_did_for_the_code_that_wrote_it(tmp_path, version):
    folder = shutil.copytree(FIXTURES / f"checkpoints-{version}", tmp_path / "checkpoints")
    for _ in range(2):  # the second time from the checkpoint that the first wrote
        learned = fixture_run(folder, as_begun(STORED_RUN, stored_identity(Location(folder))))
        assert ("model.norm.weight" in learned.weights) == (version != "v2-weights")
    for name, expected in load_file(folder / "end.safetensors").items():
        found = state_of(folder, 4)[name][: len(expected)]
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-6 if found.is_floating_point() else 2)


def test_a_long_run_from_before_embeddings_were_trained_keeps_its_rates():
    options = replace(STORED_RUN, steps=2000)
    stored = stored_identity(Location(FIXTURES / "checkpoints-v2-weights"))
    stored |= {"steps": 2000, "learning_rate": round(3.3e-4 / math.sqrt(2), 8), "prior_strength": 0.6}
    stored["prune_only"] = list(options.prune_only)  # that version left it to a fingerprint
    assert len(changes(stored, identity_of(options, 16, {}))) == 2
    assert not changes(stored, identity_of(as_begun(options, stored), 16, {}))
