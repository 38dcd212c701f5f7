"""A whole run in the caller's process."""

import contextlib
import itertools
import json
import shutil
from pathlib import Path

import datasets
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import maskllm
from maskllm.config import Config
from maskllm.generation.part_writer import PartWriter
from maskllm.io.export_manifest import MANIFEST
from maskllm.learning.trainer import Trainer
from maskllm.model import loading
from maskllm.pipeline import sequence
from maskllm.pipeline.executor import InProcess
from maskllm.pipeline.text import Stores, tokens_to_generate
from support.models import english, tiny_tokenizer

STOPPED = Path(__file__).parents[2] / "fixtures" / "stopped-run-v1"
SHORT = {"seq_len": 32, "steps": 3, "calibration_samples": 4, "eval_windows": 2, "device": "cpu"}


def test_a_run_that_a_signal_stopped_under_version_1_ends_as_it_would_have(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(shutil.copytree(STOPPED, tmp_path / "moved"))
    with caplog.at_level("INFO", "maskllm"):
        report = maskllm.run(config="run.yaml")
    assert "Resuming at step" in caplog.text and "Making the prior" not in caplog.text
    assert report.best_step == report.steps
    assert (
        maskllm.load_mask("run").fingerprint() == maskllm.load_mask("unbroken-mask.safetensors").fingerprint()
    )


class Elsewhere(InProcess):
    """As a cluster's node, whose working folder is not the user's."""

    def call(self, run, stage, *arguments):
        with contextlib.chdir(run.config.out):
            return stage(*arguments)


def test_what_is_shared_names_no_folder_wherever_it_is_written(tiny_llama, text_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_llama, "acme/tuned")
    for folder in ("acme-logs", "ann's acme"):
        Path(folder).mkdir()
        shutil.copy(text_file, folder)
    data = ("1", "acme-l*/english.txt", "1", "ann's acme/english.txt")
    config = Config(model="acme/tuned", data=data, out="acme-runs/one", reply_tokens=2, **SHORT)
    sequence.run("learn", config, Elsewhere())
    for name in ("report.json", "report.html", "mask.safetensors", "model/README.md", f"model/{MANIFEST}"):
        assert b"acme" not in Path("acme-runs/one", name).read_bytes(), name
    report = json.loads(Path("acme-runs/one/report.json").read_text())
    assert (report["model"], report["data"]) == (".../tuned", ["1", ".../english.txt"] * 2)


def test_a_chat_run_of_version_2_is_finished_and_extends_as_it_did_then(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STOPPED.with_name("finished-run-v2"), tmp_path / "moved"))
    state, export = Path("run/run.json").read_bytes(), Path("run/packed/model.safetensors").read_bytes()
    assert maskllm.run(config="run/config.yaml").steps == 4 and Path("run/run.json").read_bytes() == state
    assert maskllm.run(config="run.yaml", steps=12).steps == 12
    found = load_file(next(Path("run/checkpoints/step-00000012").iterdir()))["logits"]
    torch.testing.assert_close(found, load_file("logits-at-12.safetensors")["logits"], rtol=0, atol=2)
    assert Path("run/earlier/4-steps/packed/model.safetensors").read_bytes() == export


def test_a_run_that_was_made_with_unloop_opens_as_it_is(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(shutil.copytree(STOPPED.with_name("finished-run-v2"), tmp_path / "moved"))
    state, config = Path("run/run.json"), Path("run/config.yaml")
    state.write_text(stored := state.read_text().replace('unloop": 0', 'unloop": 2'))
    config.write_text(config.read_text().replace("unloop: false", "unloop: true"))
    assert maskllm.run(config=config).steps == 4 and state.read_text() == stored
    assert "unloop is ignored" in caplog.text


def test_the_window_grows_to_hold_the_chats_and_a_small_one_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "DEFAULT_WINDOW", 32)
    turns = ([("user", f"{n} {english()[: 200 * (n % 4 == 0)]}"), ("assistant", "Yes.")] for n in range(48))
    chats = ({"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns)
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    options = SHORT | {
        "model": STOPPED.with_name("finished-run-v2") / "model",
        "data": tmp_path / "chats.jsonl",
    }
    with pytest.raises(maskllm.UserError, match="12 of them lose their last answer"):
        maskllm.run(**options, out=tmp_path / "run")
    report = maskllm.run(**options | {"seq_len": None}, out=tmp_path / "run")
    assert report.seq_len == 256 and not any("longer than the window" in note for note in report.notes)
    assert maskllm.run(**options | {"seq_len": None}, out=tmp_path / "run") == report


def test_a_log_of_prompts_is_answered_by_the_dense_model_and_learned_as_it_wrote(tmp_path):
    dense = STOPPED.with_name("finished-run-v2") / "model"
    asked = [[{"role": "user", "content": f"Is {n} even?"}] for n in range(24)]
    (tmp_path / "log.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in asked))
    options = SHORT | {"model": dense, "data": tmp_path / "log.jsonl", "out": tmp_path / "run", "seq_len": 64}
    with pytest.raises(maskllm.UserError, match="validation_data holds prompts with no answers"):
        maskllm.run(**options, validation_data=options["data"])
    assert not options["out"].exists()
    report = maskllm.run(**options)
    assert any("prompts alone" in note for note in report.notes) and maskllm.run(**options) == report

    model, tokenizer = AutoModelForCausalLM.from_pretrained(dense), AutoTokenizer.from_pretrained(dense)
    store = Config(data=(str(tmp_path / "run/generated/answers/tokens"),), seq_len=64)
    splits = Stores().open(store, tokenizer)
    examples = splits.examples("test")
    assert len(examples) == 8 and not any(example.prompt in splits.learned() for example in examples)
    for prompt, answer, *_ in examples:
        stock = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=len(answer))
        assert stock[0, len(prompt) :].tolist() == answer


def test_a_data_set_is_taken_and_known_again_and_the_model_is_loaded_once(tiny_llama, tmp_path, monkeypatch):
    loads, load = [], loading.load_model
    monkeypatch.setattr(loading, "load_model", lambda options: loads.append(options) or load(options))
    rows = datasets.Dataset.from_dict({"text": english()[:20_000].split("\n\n")})
    options = SHORT | {"model": tiny_llama, "out": tmp_path / "run"}
    report = maskllm.run(data=rows, **options)
    assert len(loads) == 1

    shutil.rmtree(tmp_path / "run/model")
    assert maskllm.run(data=rows, **options).perplexity == report.perplexity
    with pytest.raises(maskllm.UserError, match=r"What changed: the data\."):
        maskllm.run(data=rows.select(range(1, len(rows))), **options)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"workers": 2}, "Leave out workers and address"), ({"model": ""}, "maskllm.run needs model.")],
)
def test_a_refusal_leaves_nothing_behind(tiny_llama, text_file, tmp_path, options, words):
    with pytest.raises(maskllm.UserError, match=words):
        maskllm.run(**SHORT | {"model": tiny_llama, "data": text_file, "out": tmp_path / "run"} | options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("named", [["validation_data"], ["validation_data", "test_data"]])
def test_with_no_data_the_users_held_out_text_is_scored(tiny_llama, text_file, tmp_path, named):
    options = SHORT | {"model": tiny_llama}
    for index, name in enumerate(named):
        options[name] = tmp_path / f"{name}.txt"
        options[name].write_text(english()[index * 5000 :][:5000])
    written = maskllm.run(**options, out=tmp_path / "written")
    given = maskllm.run(**options, data=text_file, out=tmp_path / "given")
    assert written.perplexity["dense"] == given.perplexity["dense"]
    assert not any("not on real text" in note for note in written.notes)
    assert maskllm.run(**options, out=tmp_path / "written").perplexity == written.perplexity

    options["validation_data"].write_text("Too little.")
    with pytest.raises(maskllm.UserError, match="tokens"):
        maskllm.run(**options, out=tmp_path / "refused")
    assert not (tmp_path / "refused").exists()


@pytest.mark.parametrize("held_out", ["default", "20,40,40", "100,0,0", "validation_data"])
def test_with_no_data_enough_is_written_whatever_is_held_out(tiny_llama, text_file, tmp_path, held_out):
    given = {"default": {}, "validation_data": {held_out: (str(text_file),)}}
    options = {"seq_len": 32, "steps": 20, "batch_size": 4} | given.get(held_out, {"split": (held_out,)})
    maskllm.run(**SHORT | options, model=tiny_llama, out=tmp_path / "run")
    config = Config(**options)
    text = Stores(generated=[str(tmp_path / "run/generated/0/tokens")]).open(config, tiny_tokenizer())
    assert len(text.train.batch(0, 80).input_ids.unique(dim=0)) == 80
    if held_out == "20,40,40":
        assert len(text.test) == pytest.approx(2 * len(text.train), rel=0.2)
    if held_out == "validation_data":
        assert tokens_to_generate(config, 32) < 1.1 * 80 * 32


def test_with_no_data_a_run_writes_its_text_and_stops_do_not_change_an_extension(tiny_llama, tmp_path):
    def run(name, steps):
        return maskllm.run(
            **SHORT | {"model": tiny_llama, "out": tmp_path / name, "steps": steps, "checkpoint_every": 2}
        )

    def stopped(name, steps, owner, method, calls):
        original, count = getattr(owner, method), itertools.count()

        def failing(*arguments):
            if next(count) == calls:
                raise KeyboardInterrupt
            return original(*arguments)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(owner, method, failing)
            run(name, steps)

    assert any("not on real text" in note for note in run("calm", 10).notes)
    report = run("calm", 30)
    assert (report.steps, report.history[-1]["step"]) == (30, 30)

    stopped("stormy", 10, PartWriter, "__call__", 1)
    run("stormy", 10)
    stopped("stormy", 30, PartWriter, "__call__", 1)
    stopped("stormy", 30, Trainer, "step", 5)
    assert maskllm.load_mask(tmp_path / "stormy").names  # the best so far
    run("stormy", 30)
    calm, stormy = (
        load_file(max((tmp_path / name).glob("checkpoints/step-*/*"))) for name in ("calm", "stormy")
    )
    torch.testing.assert_close(stormy, calm, rtol=0, atol=0)

    stores = [str(store) for store in sorted(tmp_path.glob("calm/generated/*/tokens"))]
    first, both = (
        Stores(generated=some).open(Config(seq_len=32), tiny_tokenizer()) for some in (stores[:1], stores)
    )
    assert both.train.batch(0, 40).input_ids.equal(first.train.batch(0, 40).input_ids)
    assert len(both.train.batch(0, 120).input_ids.unique(dim=0)) == 120


def test_generated_text_is_mixed_in_by_its_share_and_repeats_are_named(tiny_llama, tmp_path):
    (tmp_path / "own.txt").write_text(english()[:4000])
    options = SHORT | {"model": tiny_llama, "data": tmp_path / "own.txt", "steps": 20}
    report = maskllm.run(**options, generated_share=0.25, out=tmp_path / "run")
    assert any("real text" in note for note in report.notes)
    assert any("times over" in note and "--generated-share" in note for note in report.notes)

    config = Config(data=(str(tmp_path / "own.txt"),), seq_len=32, generated_share=0.25)
    own = Stores().open(config, tiny_tokenizer())
    mixed = Stores(generated=[str(tmp_path / "run/generated/0/tokens")]).open(config, tiny_tokenizer())
    theirs = {tuple(row) for row in own.train.batch(0, len(own.train)).input_ids.tolist()}
    assert sum(tuple(row) not in theirs for row in mixed.train.batch(0, 80).input_ids.tolist()) == 20
    assert mixed.test.fingerprint == own.test.fingerprint


def test_a_run_for_a_format_leaves_the_packed_model_that_it_scored(tiny_llama, text_file, tmp_path):
    options = SHORT | {"model": tiny_llama, "data": text_file, "out": tmp_path, "format": "packed-int4"}
    report = maskllm.run(**options)
    plain, packed = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("model", "packed"))
    assert type(packed.model.layers[0].mlp.up_proj).__name__ == "SparseLinear"
    ids = torch.arange(20)[None]
    torch.testing.assert_close(packed(ids).logits, plain(ids).logits)

    shutil.rmtree(tmp_path / "packed")
    assert maskllm.run(**options) == report and (tmp_path / "packed/config.json").exists()
