"""Extending a chat model's run on its own replies, against their loops."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import maskllm
from maskllm.data import IGNORED
from maskllm.data.samples import loops
from maskllm.data.samples.segments import OneExamplePerRow
from maskllm.generation.own_replies import as_learned, samples_of
from maskllm.generation.part_writer import PartWriter
from maskllm.generation.parts import read_parts
from maskllm.io.generated import RECORD
from maskllm.io.storage import Location
from maskllm.learning import loss
from maskllm.learning.parallel.ranks import Group
from maskllm.learning.trainer import Trainer
from maskllm.model.head import Head
from support import runs
from support.models import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.slow

FIXTURE = Path(__file__).parents[2] / "fixtures" / "replies-v1"
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
SHORT = {"seq_len": 128, "steps": 4, "calibration_samples": 4, "eval_windows": 2, "device": "cpu"}
END = 2


def looping_model():
    """Its likeliest token is the last one again, so every greedy reply loops."""
    model = tiny_model(head_dim=32)
    embeddings = model.model.embed_tokens.weight
    model.lm_head.weight.copy_(torch.nn.functional.normalize(embeddings) * 0.6)
    return model


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("chat"), tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    looping_model().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module", params=[False, True], ids=["frozen", "trained"])
def finished(chat, tmp_path_factory, request):
    options = SHORT | {"model": chat, "update_weights": request.param}
    maskllm.run(out=(out := tmp_path_factory.mktemp("run")), **options)
    return out, options


@given(
    st.lists(st.integers(3, 4), min_size=1, max_size=6),
    st.lists(st.integers(3, 9), max_size=30),
    st.booleans(),
)
def test_only_the_first_repeats_of_an_endless_loop_are_struck(cycle, opening, ends):
    reply = [*opening, *cycle * 200][:200]
    record = {"prompt_ids": [5] * 30, "reply_ids": as_learned(reply, 200 + ends, END)}
    packed = samples_of([(json.dumps(record) + "\n").encode() * 2], 512, seed=0)
    text = bytes(reply)
    again = [end for end in range(10, 200) if text.find(text[end - 10 : end + 1]) < end - 10][:16]
    scored, loop_tokens = ([*reply, END], []) if ends else (reply[: again[-1] + 1], again)
    for samples, rows in ((packed, 1), (packed.map_sources(OneExamplePerRow), 2)):
        batch = samples.batch(0, rows)
        kept = batch.labels != IGNORED
        assert batch.labels[kept].tolist() == scored * 2 and not batch.loop_tokens[~kept].any()
        assert np.flatnonzero(batch.loop_tokens[kept]).tolist() == loop_tokens + [
            n + len(scored) for n in loop_tokens
        ]


def test_a_long_reply_that_does_not_loop_stays_whole():
    reply = [*range(100), *range(20), *range(100, 200)]
    assert as_learned(reply, len(reply), END) == reply
    assert not loops.find_loop_tokens(np.array([reply])).any()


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
    found, gradient = loss.Loss(head, head, Group(), False)(
        hidden, teacher, labels, torch.ones(()), loop_tokens
    )

    expected = 0
    for row, place in (labels[:, 1:] != IGNORED).nonzero():
        wanted = model.lm_head(teacher[row, place]).softmax(-1)
        wanted[labels[row, place + 1]] *= ~loop_tokens[row, place + 1]
        predicted = model.lm_head(hidden[row, place]).log_softmax(-1)
        expected += torch.nn.functional.kl_div(predicted, wanted / wanted.sum(), reduction="sum")
    torch.testing.assert_close(found, expected.detach(), rtol=1e-4, atol=0)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, hidden)[0], rtol=1e-3, atol=1e-5)


def test_the_extension_learns_against_the_sparse_models_own_loops(finished, tmp_path, monkeypatch):
    run, options = finished
    out = shutil.copytree(run, tmp_path / "run")
    report = maskllm.run(out=out, **options | {"steps": 40, "unloop": True})
    assert report.best_step == 40 and "--unloop" in report.command
    assert [path.name for path in (out / "generated").iterdir()] == ["0"]
    assert not (out / "replies/40/model").exists()

    parts, before = read_parts(Location(out / "replies/40/text")), load(run)
    for record in map(json.loads, parts[0].splitlines()[:8]):
        prompt, reply = torch.tensor([record["prompt_ids"]]), record["reply_ids"]
        stock = before.generate(prompt, do_sample=False, max_new_tokens=len(reply))
        assert stock[0, prompt.shape[1] :].tolist() == reply

    batch = samples_of(parts, 128, seed=0).batch(0, 8)

    def goes_on(model):
        chances = model(**batch.inputs()).logits[:, :-1].softmax(-1).gather(-1, batch.input_ids[:, 1:, None])
        return chances[batch.loop_tokens[:, 1:]].mean().item()

    monkeypatch.setattr(loss, "STRIKE", 0)
    maskllm.run(out=shutil.copytree(run, tmp_path / "plain"), **options | {"steps": 40, "unloop": True})
    assert goes_on(load(out)) < 0.9 * goes_on(load(tmp_path / "plain"))


def test_a_second_round_generates_no_text_of_the_dense_model(finished, tmp_path):
    run, options = finished
    out = shutil.copytree(run, tmp_path / "run")
    for steps in (20, 22):  # the first run's text is too short for 20 steps
        maskllm.run(out=out, **options | {"steps": steps, "unloop": True})
    assert [path.name for path in (out / "generated").iterdir()] == ["0"]
    assert sorted(path.name for path in (out / "replies").iterdir()) == ["20", "22"]


def load(run):
    return AutoModelForCausalLM.from_pretrained(run / "model")


def test_stops_do_not_change_the_result_and_the_flag_is_part_of_the_run(finished, tmp_path):
    run, options = finished
    options = options | {"steps": 10, "unloop": True, "checkpoint_every": 2, "validate_every": 2}
    maskllm.run(out=shutil.copytree(run, tmp_path / "whole"), **options)
    out = shutil.copytree(run, tmp_path / "stopped")
    for owner, name, after in ((PartWriter, "__call__", 1), (Trainer, "step", 3)):
        real, calls = getattr(owner, name), itertools.count()

        def stopping(*arguments, real=real, calls=calls, after=after):
            if next(calls) == after:
                raise KeyboardInterrupt
            return real(*arguments)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(owner, name, stopping)
            maskllm.run(out=out, **options)
    with pytest.raises(maskllm.UserError, match="What changed: the use of unloop"):
        maskllm.run(out=out, **options | {"unloop": False})
    maskllm.run(out=out, **options)
    torch.testing.assert_close(load(out).state_dict(), load(tmp_path / "whole").state_dict(), rtol=0, atol=0)
    assert maskllm.run(out=out, **options | {"steps": 12, "unloop": False}).steps == 12


def test_the_command_unloops_a_run_in_an_object_store_on_two_workers(chat, s3):
    options = SHORT | {"model": chat, "out": str(s3 / "chat")}
    maskllm.run(**options)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (options | {"steps": 8}).items()]
    with runs.maskllm("run", *flags, "--unloop", "--workers", "2") as command:
        assert "Resuming at step 4 of 8" in command.wait().stderr
    assert json.loads((s3 / "chat" / "report.json").read_bytes())["best_step"] == 8
    assert sorted(child.name for child in (s3 / "chat" / "replies" / "8").children()) == ["text", "whole"]


@pytest.mark.parametrize(
    ("first", "then", "words"),
    [
        (None, {}, "holds none"),
        ({}, {"steps": 4}, "Raise steps, for example to 6"),
        ({"loss": "next-token"}, {}, "loss=.distill."),
        ({"data": "text"}, {}, "data has none"),
        ({"model": "base", "data": "text"}, {}, "chat template"),
    ],
)
def test_a_refusal_leaves_the_run_as_it_was(chat, tiny_llama, text_file, tmp_path, first, then, words):
    named = {"text": text_file, "base": tiny_llama}
    options = (
        SHORT | {"model": chat, "out": tmp_path} | {k: named.get(v, v) for k, v in (first or {}).items()}
    )
    if first is not None:
        maskllm.run(**options)
    before = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}
    with pytest.raises(maskllm.UserError, match=words):
        maskllm.run(**options | {"steps": 6, "unloop": True} | then)
    assert {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")} == before


def test_replies_of_version_1_open_and_a_newer_version_is_refused(tmp_path):
    batch = samples_of(read_parts(Location(FIXTURE)), 64, seed=0).batch(0, 1)
    assert batch.labels[batch.labels != IGNORED].tolist() == [7] * 27 + [8, 9, END]
    assert batch.loop_tokens.sum() == 16
    record = shutil.copytree(FIXTURE, tmp_path / "newer") / RECORD
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": 3}))
    with pytest.raises(maskllm.UserError, match="version 3"):
        read_parts(Location(record.parent))
