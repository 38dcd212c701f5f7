import functools

import pytest
import torch

from maskllm.config.data import DataOptions
from maskllm.config.learn import LearnOptions
from maskllm.data import open_splits
from maskllm.learning import learn, warm_up
from support.learning import english_splits, magnitude_prior, write_pairs
from support.models import tiny_model, tiny_tokenizer


@pytest.fixture
def graphs(monkeypatch):
    """What torch.compile traces. Tracing is real; the graphs run as they are, which needs no C++ compiler."""
    traced = []

    def backend(graph, _inputs):
        traced.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    yield traced
    torch.compiler.reset()


def test_after_a_warm_up_a_run_compiles_nothing(graphs):
    model, options = tiny_model(num_hidden_layers=3), LearnOptions(steps=2, compile=True, device="cpu")
    warm_up(model.config, options, 32)
    assert len(graphs) == 3  # a block with and without gradients, and the loss
    learn(model, english_splits(), magnitude_prior(model), options)
    assert len(graphs) == 3
    assert model.config.num_hidden_layers == 3


@pytest.mark.parametrize(("recipe", "count"), [("graded", 3), ("task", 4)])  # with the hidden loss
def test_a_warm_up_for_packed_examples_serves_any_recipe(graphs, tmp_path, recipe, count):
    splits = open_splits(
        DataOptions(data=(str(write_pairs(tmp_path / "pairs.jsonl")),)), tiny_tokenizer(), 64
    )
    model, options = tiny_model(), LearnOptions(recipe=recipe, steps=2, compile=True, device="cpu")
    warm_up(model.config, options, 64, packed=True)
    assert len(graphs) == count
    learn(model, splits, magnitude_prior(model), options)
    assert len(graphs) == count


def test_a_run_that_will_not_compile_needs_no_warm_up(graphs):
    warm_up(tiny_model().config, LearnOptions(device="cpu"), 32)
    assert not graphs


def test_compiled_blocks_round_their_activations_and_share_their_code(graphs):
    model = tiny_model(num_hidden_layers=3, initializer_range=0.1)

    def losses(**settings):
        options = LearnOptions(steps=2, update_weights=True, recompute=1, device="cpu", **settings)
        history = learn(model, english_splits(), magnitude_prior(model), options).history
        return [history[-1].loss, history[-1].validation_loss]

    losses(compile=True)  # code without the rounding, which must not be reused
    before, format = len(graphs), "packed-fp8-dynamic"
    assert losses(compile=True, format=format) == pytest.approx(losses(format=format), rel=1e-6)
    assert len(graphs) - before == 2  # a block for training and for validation; the teacher's is reused
