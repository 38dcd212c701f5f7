import pytest
import torch

from support.learning import by_name, english_splits, run_steps, start_trainer
from support.models import tiny_model
from support.textbook import textbook_logits

CASES = {
    "graded": ("llama", {"state": "lean-fp32"}),
    "graded with the full state": ("gpt2", {"state": "full"}),
    "paper": ("llama", {"recipe": "paper"}),
    "paper on transposed weights": ("gpt2", {"recipe": "paper"}),
    "lean": ("llama", {"recipe": "lean", "state": "lean-fp32"}),
    "lean on transposed weights": ("gpt2", {"recipe": "lean", "state": "lean-fp32"}),
    "fresh noise in each round": ("llama", {"recipe": "paper", "micro_batch": 2}),
    "accumulated, recomputed": (
        "llama",
        {"recipe": "lean", "state": "full", "micro_batch": 1, "recompute": 1},
    ),
    "hard samples": ("llama", {"recipe": "paper", "hard": True}),
    "clipped": ("llama", {"recipe": "paper", "regularizer": 10.0}),
    "capped logits and a sliding window": ("gemma2", {"recipe": "lean", "state": "lean-fp32"}),
    "1:4": ("llama", {"recipe": "paper", "pattern": "1:4"}),
    "4:8": ("llama", {"recipe": "lean", "state": "lean-fp32", "pattern": "4:8"}),
}


@pytest.mark.parametrize(("family", "settings"), CASES.values(), ids=CASES)
def test_twenty_steps_match_plain_autograd(family, settings):
    # Larger weights than the default make the loss, and not the weight decay, what moves the logits.
    model, splits = tiny_model(family, initializer_range=0.1), english_splits()
    trainer = start_trainer(model, splits, steps=25, seed=3, **settings)
    start = by_name(trainer, trainer.optimizer.masks.logits)
    run_steps(trainer, splits, 20)

    batches = [splits.train.batch(4 * step, 4) for step in range(20)]
    expected = textbook_logits(
        model, start, batches, trainer.recipe, 25, trainer.pattern, trainer.plan.rounds, 3
    )
    for name, found in by_name(trainer, trainer.optimizer.masks.logits).items():
        assert (expected[name] - start[name]).abs().max() > 1e-3
        torch.testing.assert_close(found, expected[name], rtol=0, atol=1e-5)


@pytest.mark.parametrize(("momentum", "size"), [(0, 2.5), (None, 3.5)])
def test_the_bytes_a_weight_of_lean_state(momentum, size):
    trainer = start_trainer(tiny_model(), english_splits(), momentum=momentum)
    masks = trainer.optimizer.masks
    assert sum(t.nbytes for t in trainer.optimizer.tensors().values()) == size * trainer.flat.frozen.numel()
    assert masks.logit_gradient.data_ptr() == trainer.flat.gradient.data_ptr()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_layer_gets_the_same_gradient_with_and_without_recomputation(dtype):
    model, splits, gradients = tiny_model("gpt2", resid_pdrop=0.5), english_splits(), []
    for recompute in (0, 2):
        trainer = start_trainer(model, splits, recipe="paper", recompute=recompute, dtype=dtype)
        run_steps(trainer, splits, 1)
        gradients.append(by_name(trainer, trainer.optimizer.masks.logit_gradient))
    for name, gradient in gradients[0].items():
        assert gradient.abs().max() > 0
        assert torch.equal(gradient, gradients[1][name])


@pytest.mark.parametrize("recipe", ["sr-ste", "fixed"])
def test_weight_training_matches_its_definition_under_plain_autograd(recipe):
    model, splits = tiny_model(), english_splits()
    settings = {
        "loss": "next-token",
        "weight_learning_rate": 2.5e-3,
        "embedding_learning_rate": 0,
        "steps": 10**6,
    }
    trainer = start_trainer(model, splits, recipe=recipe, update_weights=True, **settings)
    run_steps(trainer, splits, 3)

    found = by_name(trainer, trainer.optimizer.values)
    weights = {name: model.get_parameter(name).clone().requires_grad_() for name in found}
    rates = [{"params": [w], "lr": 2.5e-3 * w.square().mean().sqrt().item()} for w in weights.values()]
    adam = torch.optim.Adam(rates, betas=(0.9, 0.95))
    first = {name: trainer.pattern.top(w.abs()) for name, w in weights.items()}
    for step in range(3):
        ids = splits.train.batch(4 * step, 4).input_ids
        pruned = {name: w.detach() * ~trainer.pattern.top(w.abs()) for name, w in weights.items()}
        sparse = {
            name: w * first[name] if recipe == "fixed" else w - pruned[name] for name, w in weights.items()
        }
        torch.func.functional_call(model, sparse, (ids,), {"labels": ids}).loss.backward()
        for name, w in weights.items():
            w.grad += 2e-4 * pruned[name] * (recipe == "sr-ste")
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        adam.step()
        adam.zero_grad()
    for name, w in weights.items():
        torch.testing.assert_close(found[name].view_as(w), w.detach(), rtol=0, atol=2e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("trained", [False, True], ids=["frozen", "trained"])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled in a CUDA graph"])
def test_a_gpu_takes_the_same_steps_as_a_cpu(compiled, trained):
    model, splits, states = tiny_model(initializer_range=0.1), english_splits(), []
    for device in ("cpu", "cuda"):
        settings = {"state": "lean-fp32", "dtype": "float32", "compile": compiled and device == "cuda"}
        settings |= {"noise": 0.3, "steps": 25, "micro_batch": 2, "update_weights": trained}
        trainer = start_trainer(model, splits, device, **settings)
        run_steps(trainer, splits, 10)
        states.append([trainer.optimizer.masks.logits.cpu(), *(o.values.cpu() for o in trainer.optimizers)])
    assert "Triton" in trainer.optimizer.kernels.NAME
    for expected, found in zip(*states, strict=True):
        # Adam makes a whole step of a gradient that is only rounding error, so a few trained weights differ.
        assert (found - expected).abs().gt(2e-5).float().mean() <= 0.002 * trained
