"""The recipe for chats and prompts."""

import copy
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import maskllm
from maskllm.config.data import DataOptions
from maskllm.config.learn import LearnOptions
from maskllm.data import IGNORED, open_splits
from maskllm.io.storage import Location
from maskllm.learning import Interrupted, learn, own_replies, speedups
from maskllm.learning.plan import learnable, make_plan
from maskllm.learning.record import recorder
from maskllm.learning.trainer import Trainer
from maskllm.masks.load import apply_with_weights
from maskllm.model.layers import decoder_blocks
from support.learning import (
    magnitude_mask,
    magnitude_prior,
    start_trainer,
    state_of,
    stop_after,
    trained_model,
    write_pairs,
)
from support.models import tiny_model, tiny_tokenizer

LOSS = {"hidden_weight": 5, "distill_temperature": 2}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("task") / "pairs.jsonl")


@pytest.fixture(scope="module")
def splits(pairs):
    return open_splits(DataOptions(data=(str(pairs),)), tiny_tokenizer(), 64)


def examples_in(batch):
    for ids, labels, places in zip(batch.input_ids, batch.labels, batch.position_ids, strict=True):
        starts = (places == 0).nonzero().flatten()[1:]
        yield from zip(ids.tensor_split(starts), labels.tensor_split(starts), strict=True)


def outputs(model, ids):
    """The logits, and what each block puts out."""
    found = []
    with ExitStack() as hooks:
        for block in decoder_blocks(model):
            hooks.enter_context(block.register_forward_hook(lambda _m, _i, out: found.append(out[0])))
        return model(ids[None]).logits[0], found


@pytest.mark.parametrize(("family", "how"), [("llama", {}), ("gpt2", {"recompute": 1, "micro_batch": 2})])
def test_the_gradient_is_that_of_both_losses_on_each_example_alone(splits, family, how):
    model, batch = tiny_model(family, initializer_range=0.1), splits.train.batch(0, 4)
    trainer = start_trainer(model, splits, recipe="fixed", update_weights=True, **LOSS, **how)
    trainer.step(0, batch)

    student, total, tokens = copy.deepcopy(model), 0, 0
    magnitude_mask(model).apply(student)
    for ids, _ in examples_in(batch):
        (wanted, theirs), (found, ours) = outputs(model, ids), outputs(student.requires_grad_(), ids)
        wanted, found = ((logits[:-1] / 2).log_softmax(-1) for logits in (wanted, found))
        errors = [
            ((a - b).square().mean(-1) / b.square().mean(-1))[1:] for a, b in zip(ours, theirs, strict=True)
        ]
        total += 2 * (wanted.exp() * (wanted - found)).sum() + 5 * torch.stack(errors).mean(0).sum()
        tokens += len(ids) - 1
    (total / tokens).backward()
    assert trainer.loss_sum.item() == pytest.approx(total.item() / tokens, rel=1e-4)
    for weight, gradient in trainer.flat.gather(trainer.flat.gradient):
        expected = student.get_parameter(weight.layer.name).grad
        assert (weight.shaped(gradient, weight.shape) - expected).norm() < 1e-3 * expected.norm()


def test_the_best_mask_is_the_one_whose_answers_are_nearest_to_the_dense_models(splits):
    dense, student = trained_model(), trained_model()
    options = LearnOptions(recipe="task", steps=6, validate_every=2)
    learned = learn(student, splits, magnitude_prior(student), options)
    apply_with_weights(student, learned.mask, learned.weights)
    found = []
    for ids, labels in examples_in(splits.validation.batch(0, len(splits.validation))):
        wanted, ours = (model(ids[None]).logits[0, :-1].log_softmax(-1) for model in (dense, student))
        found += (wanted.exp() * (wanted - ours)).sum(-1)[labels[1:] != IGNORED].tolist()
    assert learned.best_loss == pytest.approx(sum(found) / len(found), rel=1e-3)


@pytest.mark.parametrize("stop", [3, 4])  # between two steps on the same own replies, and before new ones
def test_a_stopped_run_resumes_to_the_same_state(splits, tmp_path, stop):
    model, options = trained_model(), LearnOptions(recipe="task", steps=8, validate_every=2, own_replies=0.75)

    def run(name, **how):
        learn(model, splits, magnitude_prior(model), options, checkpoints=Location(tmp_path / name), **how)
        return state_of(tmp_path / name, 8)

    with pytest.raises(Interrupted):
        run("stopped", should_stop=stop_after(stop))
    torch.testing.assert_close(run("stopped"), run("whole"), rtol=0, atol=0)


def test_the_time_left_counts_the_replies_that_are_yet_to_be_written(splits, monkeypatch):
    clock, found = [0.0], []

    def taking(seconds, method):
        def timed(*arguments):
            clock[0] += seconds
            return method(*arguments)

        return timed

    def now():
        clock[0] += 1e-9
        return clock[0]

    for module in (own_replies, recorder):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=now))
    monkeypatch.setattr(Trainer, "step", taking(1, Trainer.step))
    monkeypatch.setattr(own_replies.OwnReplies, "_answer", taking(30, own_replies.OwnReplies._answer))
    model, options = tiny_model(), LearnOptions(recipe="task", steps=14, own_replies=0.5)
    learn(model, splits, magnitude_prior(model), options, observe=lambda x: found.append((x, clock[0])))
    assert clock[0] == pytest.approx(14 + 4 * 30)
    last_phase = [at + event.seconds_left for event, at in found if event.step > 7]
    assert last_phase == pytest.approx([clock[0]] * 7)


@pytest.mark.parametrize(
    ("family", "sizes", "plain"), [("llama", {}, True), ("mistral", {"sliding_window": 8}, False)]
)
def test_packed_examples_bring_their_own_mask_only_where_it_is_the_models(splits, family, sizes, plain):
    options, batch, losses = (
        LearnOptions(recipe="fixed", update_weights=True, **LOSS),
        splits.train.batch(0, 4),
        [],
    )
    for graph in (False, True):
        model = tiny_model(family, initializer_range=0.1, **sizes)
        layers, mask = learnable(model, options).pruned, magnitude_mask(model)
        plan = replace(make_plan(model, layers, options, 64, None), cuda_graph=graph)
        trainer = Trainer(model, layers, options, plan, torch.device("cpu"), batch, ExitStack())
        losses.append(trainer.validate(splits.validation, trainer.flat.choices_of(mask)))
    assert trainer._own_mask == speedups.attends_plainly(model.model, decoder_blocks(model), batch) == plain
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


@pytest.mark.gpu
def test_a_cuda_graph_of_packed_examples_learns_as_plain_code_does(splits, caplog):
    def losses(compile):
        model = tiny_model(initializer_range=0.1)
        options = LearnOptions(recipe="task", steps=4, compile=compile, format="packed-fp8-dynamic")
        return [event.loss for event in learn(model, splits, magnitude_prior(model), options).history[1:]]

    with caplog.at_level("INFO", "maskllm"):
        assert losses(True) == pytest.approx(losses(False), rel=0.05)  # both round to 16 and to 8 bits
    assert "without a CUDA graph" not in caplog.text


def test_a_run_takes_it_only_where_all_of_the_text_is_a_task(tiny_llama, pairs, text_file, tmp_path):
    def recipe(name, **options):
        options = {
            "steps": 1,
            "seq_len": 64,
            "prior": "magnitude",
            "eval_windows": 2,
            "max_prompts": 2,
        } | options
        return maskllm.run(model=tiny_llama, out=tmp_path / name, reply_tokens=2, **options).recipe

    assert recipe("a", data=pairs) == recipe("a", data=pairs, steps=2) == "task"
    assert (
        recipe("b", data=[1, pairs, 1, text_file]) == recipe("c", data=pairs, loss="next-token") == "graded"
    )
