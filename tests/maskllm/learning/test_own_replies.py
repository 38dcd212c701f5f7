"""The last phase, on the sparse model's own replies and against their loops."""

import copy
import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import maskllm
from maskllm.config.data import DataOptions
from maskllm.config.learn import LearnOptions
from maskllm.data import IGNORED, open_splits
from maskllm.data.samples.segments import OneExamplePerRow
from maskllm.learning import as_begun, loss
from maskllm.learning.identity import changes, identity_of
from maskllm.learning.loops import broken_off, find_loop_tokens
from maskllm.learning.own_replies import OwnReplies
from maskllm.learning.parallel.ranks import Group
from maskllm.learning.record.recorder import Progress
from maskllm.learning.trainer import Trainer
from maskllm.model.head import Head
from support.architectures import tiny_architecture
from support.learning import english_splits, start_trainer, write_pairs
from support.models import english, tiny_model, tiny_tokenizer

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
END = 2


def looping_model():
    """Its likeliest token is the last one again, so every greedy reply loops."""
    model = tiny_model(head_dim=32)
    model.lm_head.weight.copy_(torch.nn.functional.normalize(model.model.embed_tokens.weight) * 0.6)
    return model


def struck(reply):
    labels = np.array([[IGNORED, *reply, IGNORED]])
    return np.flatnonzero(find_loop_tokens(labels)[0, 1:]).tolist()


@given(st.lists(st.integers(3, 4), min_size=1, max_size=6), st.lists(st.integers(3, 9), max_size=30))
def test_only_the_first_repeats_of_an_endless_loop_are_struck(cycle, opening):
    reply = [*opening, *cycle * 200][:200]
    text = bytes(reply)
    again = [end for end in range(10, 200) if text.find(text[end - 10 : end + 1]) < end - 10][:16]
    learned = broken_off(reply, answer=[5, END])
    assert learned == reply[: again[-1] + 1] and struck(learned) == again
    assert not struck([*reply, END]) and not struck(broken_off(reply, answer=[*reply, END]))


def test_a_reply_that_is_only_cut_off_in_a_repeated_phrase_is_no_loop():
    reply = [*range(200), *range(12)]
    assert struck(reply) and broken_off(reply, [END]) == reply[:-2] and not struck(reply[:-2])


def test_the_loss_is_the_divergence_from_a_teacher_without_the_struck_tokens(monkeypatch):
    monkeypatch.setattr(loss, "CPU_LOGITS", 512 * 4)  # several chunks
    torch.manual_seed(0)
    head, labels, loop_tokens = (
        Head(model := tiny_model()),
        torch.randint(512, (2, 9)),
        torch.rand(2, 9) < 0.4,
    )
    labels[0, :3] = IGNORED
    hidden, teacher = torch.randn(2, 9, 64, requires_grad=True), 20 * torch.randn(2, 9, 64)
    teacher[:, :-1] += 200 * model.lm_head.weight[labels[:, 1:].clamp(min=0)]  # so that it favours them
    found, gradient = loss.Loss(head, head, Group(), False, 2)(
        hidden, teacher, labels, torch.ones(()), loop_tokens
    )

    expected = 0
    for row, place in (labels[:, 1:] != IGNORED).nonzero():
        temperature, weight = (1, loss.LOOP_WEIGHT) if loop_tokens[row, place + 1] else (2, 2)
        wanted = (model.lm_head(teacher[row, place]) / temperature).softmax(-1)
        wanted[labels[row, place + 1]] *= ~loop_tokens[row, place + 1]
        predicted = (model.lm_head(hidden[row, place]) / temperature).log_softmax(-1)
        expected += weight * torch.nn.functional.kl_div(predicted, wanted / wanted.sum(), reduction="sum")
    torch.testing.assert_close(found, expected.detach(), rtol=1e-4, atol=0)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, hidden)[0], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("packed", [True, False])
def test_the_last_steps_hold_the_hard_masks_replies_to_the_displaced_prompts(tmp_path, packed):
    splits = open_splits(DataOptions(data=(str(write_pairs(tmp_path / "a.jsonl")),)), tiny_tokenizer(), 64)
    splits = splits if packed else replace(splits, train=splits.train.map_sources(OneExamplePerRow))
    dense, written = tiny_model(initializer_range=0.2), []
    trainer = start_trainer(dense, splits, recipe="task", steps=8, own_replies=0.5)
    phase, batch = OwnReplies(trainer, splits, written), splits.train.batch(16, 4)
    assert phase.mixed_into(batch, 3) is batch and not written
    mixed = phase.mixed_into(batch, 4)
    assert torch.equal(mixed.input_ids[2:], batch.input_ids[2:])

    def holds(rows, ids):
        return any(row[n : n + len(ids)] == ids for row in rows.tolist() for n in range(len(row)))

    sparse, chats = copy.deepcopy(dense), []
    for weight, values in trainer.flat.gather(trainer.flat.masked):
        sparse.get_parameter(weight.layer.name).copy_(weight.shaped(values, weight.shape))
        assert ((values != 0).sum(1) == 2).all()
    for chat in written:
        prompt, reply = [~token for token in chat if token < 0], [token for token in chat if token >= 0]
        greedy = sparse.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=len(reply))
        assert holds(batch.input_ids[:2], prompt)
        assert greedy[0].tolist() == prompt + reply
        chats += [reply] * holds(mixed.input_ids[:2], prompt + reply)
    scored = mixed.labels[:2][mixed.labels[:2] != IGNORED].tolist()
    assert len(chats) >= 2 and sorted(scored) == sorted(itertools.chain(*chats))


def test_running_text_has_no_prompts_to_answer():
    trainer = start_trainer(tiny_model(), splits := english_splits(), steps=4, own_replies=1)
    assert OwnReplies(trainer, splits, []).mixed_into(batch := splits.train.batch(0, 4), 0) is batch


def test_a_model_that_cannot_write_is_refused_before_the_first_step():
    model = tiny_architecture("jamba")  # with no attention at all, which transformers' cache cannot take
    trainer = start_trainer(model, splits := english_splits(), steps=4, own_replies=0.5)
    with pytest.raises(maskllm.UserError, match="Use --own-replies 0"):
        OwnReplies(trainer, splits, [])


def test_the_strike_makes_a_model_less_likely_to_go_on_with_a_loop(tmp_path, monkeypatch):
    words, path = english().split(), tmp_path / "long.jsonl"
    pairs = ({"prompt": words[n] + " is", "completion": " ".join(words[n : n + 9])} for n in range(0, 900, 9))
    path.write_text("\n".join(map(json.dumps, pairs)))
    splits, dense = open_splits(DataOptions(data=(str(path),)), tiny_tokenizer(), 64), looping_model()

    def goes_on():
        trainer = start_trainer(dense, splits, steps=40, own_replies=1, update_weights=True)
        phase, batches = OwnReplies(trainer, splits, []), []
        for step in range(40):
            batches.append(phase.mixed_into(splits.train.batch(4 * step, 4), step))
            trainer.step(step, batches[-1])
        trainer.harden(trainer.optimizer.choices())
        first = max(batches[:10], key=lambda batch: batch.loop_tokens.sum())  # the same in both runs
        chances = trainer.loss.head(trainer.decoder(**first.inputs()).last_hidden_state[:, :-1]).softmax(-1)
        return chances.gather(-1, first.input_ids[:, 1:, None])[first.loop_tokens[:, 1:]].mean().item()

    with_strike = goes_on()
    monkeypatch.setattr(loss, "STRIKE", 0)
    assert with_strike < 0.9 * goes_on()


@pytest.mark.parametrize(("reply", "best"), [([7] * 27, 2), ([*[7] * 27, END], 1)])
def test_while_loops_are_struck_the_later_mask_wins_if_it_beats_the_prior(reply, best):
    progress = Progress()
    for progress.step, divergence in enumerate([0.9, 0.4, 0.5, 1.0]):
        progress.replies = [[~5, *reply]] * (progress.step > 1)
        progress.offer(divergence, [], "")
    assert progress.best_step == best


@pytest.mark.parametrize("setting", ["own_replies", "vary_prompts"])
def test_a_task_that_began_before_a_setting_goes_on_without_it(setting):
    stored = identity_of(LearnOptions(recipe="task"), 64, {})
    assert stored.pop(setting) > 0
    assert not changes(stored, identity_of(as_begun(LearnOptions(), stored), 64, {}))


@pytest.mark.slow
def test_a_chat_model_with_no_data_has_the_phase_and_a_kill_in_it_changes_nothing(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    for part in (looping_model(), tokenizer):
        part.save_pretrained(tmp_path / "chat")
    options = {"model": tmp_path / "chat", "seq_len": 64, "steps": 20, "checkpoint_every": 1, "device": "cpu"}
    options |= {"calibration_samples": 2, "eval_windows": 2, "max_prompts": 2, "reply_tokens": 2}
    options |= {"batch_size": 2, "update_weights": True}
    assert maskllm.run(out=tmp_path / "whole", **options).recipe == "task"
    real = Trainer.step

    def killed(trainer, step, batch):
        if step == 18:  # its replies were written at step 17
            assert batch.loop_tokens is not None
            raise KeyboardInterrupt
        real(trainer, step, batch)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "step", killed)
        maskllm.run(out=tmp_path / "killed", **options)
    assert maskllm.run(out=tmp_path / "killed", **options).best_step == 20
    whole, resumed = (
        AutoModelForCausalLM.from_pretrained(tmp_path / x / "model") for x in ("whole", "killed")
    )
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
