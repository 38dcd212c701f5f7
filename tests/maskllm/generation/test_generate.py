import json
import shutil
import time
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from maskllm.config.data import TextOptions
from maskllm.config.generate import GenerationOptions
from maskllm.data import Encoder, read_documents
from maskllm.errors import UserError
from maskllm.generation.parts import Generation, in_place
from maskllm.io import lease
from maskllm.io.generated import RECORD
from maskllm.io.storage import Location
from support.cli import run_cli, run_json
from support.data import contents, jsonl
from support.models import stored_tokenizer, tiny_model, tiny_tokenizer

FIXTURES = Path(__file__).parents[2] / "fixtures"
TEMPLATE = (
    "{% if tools %}tools: {{ tools[0].function.name }}\n{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def save(folder, template=None):
    tokenizer, model = tiny_tokenizer(), tiny_model(head_dim=32)  # the smallest that vLLM takes
    tokenizer.chat_template = template
    model.lm_head.weight.mul_(25)  # so that some tokens are far likelier than others
    model.generation_config.update(do_sample=True, top_k=2)  # which must not narrow the text
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return save(tmp_path_factory.mktemp("chat"), TEMPLATE)


def generate(model, out, tokens=600, write=in_place, **options):
    options = GenerationOptions(model=model, seq_len=16, device="cpu", **options)
    return Generation(options, Location(out), tokens).run(write)


def records(folder):
    return [
        json.loads(line) for file in sorted(folder.glob("*.jsonl")) for line in file.read_bytes().splitlines()
    ]


def test_the_command_writes_text_that_data_takes(base, tmp_path):
    done = run_json("generate", "--model", base, "--out", tmp_path, "--max-tokens", 600, "--seq-len", 16)
    assert 600 <= done["tokens"] < 1000 and done["documents"] == len(records(tmp_path))
    read = [document.text for document in read_documents(TextOptions(data=(str(tmp_path),)), keep_empty=True)]
    assert read == [record["text"] for record in records(tmp_path)] and len(set(read)) > 0.9 * len(read)


def test_a_stopped_folder_ends_as_an_unbroken_one_and_a_seed_changes_it(base, tmp_path):
    def one_part(assignment, parts):
        yield next(in_place(assignment, parts))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        generate(base, tmp_path / "stopped", write=one_part)
    (tmp_path / "stopped/part-00001.jsonl").write_text("written, and killed before it was recorded")
    for name, seed in (("stopped", 0), ("whole", 0), ("other", 1)):
        generate(base, tmp_path / name, seed=seed)
    assert contents(tmp_path / "stopped") == contents(tmp_path / "whole")
    assert records(tmp_path / "other") != records(tmp_path / "whole")

    before = records(tmp_path / "whole")
    assert generate(base, tmp_path / "whole", 1200).tokens >= 1200
    assert records(tmp_path / "whole")[: len(before)] == before
    with pytest.raises(UserError, match="another --seed"):
        generate(base, tmp_path / "whole", seed=1)
    (tmp_path / "whole/part-00000.jsonl").unlink()
    with pytest.raises(UserError, match="is missing or was changed"):
        generate(base, tmp_path / "whole")


def test_a_chat_model_writes_the_questions_too(chat, tmp_path):
    generate(chat, tmp_path)
    chats = [record["messages"] for record in records(tmp_path)]
    assert {tuple(turn["role"] for turn in turns) for turns in chats} == {("user", "assistant")}
    assert len({turns[0]["content"] for turns in chats}) > len(chats) / 2


def test_prompts_are_answered_with_their_tools_and_texts_are_continued(chat, base, tmp_path):
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
    turns = [
        {"role": "user", "content": "Add 1 and 2."},
        {"role": "assistant", "content": "The logged reply."},
    ]
    generate(chat, tmp_path / "a", prompts=jsonl(tmp_path / "a.jsonl", [{"messages": turns, "tools": tools}]))
    for record in records(tmp_path / "a"):
        question, reply = record["messages"]
        assert (question, record["tools"]) == (turns[0], tools) and reply["content"] != turns[1]["content"]

    generate(base, tmp_path / "b", prompts=jsonl(tmp_path / "b.jsonl", [{"prompt": "A"}, {"prompt": "The"}]))
    assert {record["text"][0] for record in records(tmp_path / "b")} == {"A", "T"}
    with pytest.raises(UserError, match="has no chat template"):
        generate(base, tmp_path / "c", prompts=tmp_path / "a.jsonl")


def test_each_prompt_is_answered_once_and_greedily_across_a_stop(chat, tmp_path, monkeypatch):
    def one_part(job, parts):
        yield next(in_place(job, parts))
        raise KeyboardInterrupt

    monkeypatch.setattr("maskllm.generation.parts.MOST_DOCUMENTS", 2)
    prompts = jsonl(tmp_path / "log.jsonl", [{"prompt": word} for word in "abcde"])
    with pytest.raises(KeyboardInterrupt):
        generate(chat, tmp_path / "text", None, one_part, prompts=prompts)
    assert generate(chat, tmp_path / "text", None, prompts=prompts).documents == 5
    found, model = records(tmp_path / "text"), AutoModelForCausalLM.from_pretrained(chat)
    assert sorted(record["messages"][0]["content"] for record in found) == list("abcde")
    for prompt, reply in ((each["written"]["prompt"], each["written"]["reply"]) for each in found):
        stock = model.generate(torch.tensor([prompt]), do_sample=False, min_new_tokens=1, max_new_tokens=16)
        assert stock[0].tolist() == prompt + reply
    with pytest.raises(UserError, match="another kind of decoding"):
        generate(chat, tmp_path / "text", prompts=prompts)


def test_a_folder_of_other_files_is_left_alone(base, tmp_path):
    (tmp_path / "part-00000.jsonl").write_text("mine")
    code, _, err = run_cli("generate", "--model", base, "--out", tmp_path, "--max-tokens", 10)
    assert code == 2 and "already holds something else" in err


def test_a_second_writer_is_refused(base, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.1)
    generate(base, tmp_path, tokens=20)
    before = contents(tmp_path)
    with lease.writing(Location(tmp_path)):
        flags = ("--max-tokens", 200, "--seq-len", 16)
        code, _, err = run_cli("generate", "--model", base, "--out", tmp_path, *flags)
    assert code == 2 and "Another run is writing" in err and contents(tmp_path) == before


def test_a_folder_resumes_only_if_all_that_shaped_its_text_is_the_same(chat, tmp_path):
    model, out = shutil.copytree(chat, tmp_path / "model"), tmp_path / "text"
    prompts = jsonl(tmp_path / "prompts.jsonl", [{"prompt": "A", "other": "B"}])
    generate(model, out, 20, prompts=prompts)
    changes = {"encoding": "cp1250", "text_field": "other", "skip_bad": True, "dtype": "float16"}
    for name, value in (changes | {"engine": "vllm"}).items():
        with pytest.raises(UserError, match=f"another --{name.replace('_', '-')}"):
            generate(model, out, 200, prompts=prompts, **{name: value})
    assert generate(model, out, 200, prompts=prompts, engine="transformers").tokens >= 200
    (model / "chat_template.jinja").write_text(TEMPLATE.replace("assistant", "model"))
    with pytest.raises(UserError, match="another chat template"):
        generate(model, out, 20, prompts=prompts)


@pytest.mark.parametrize("version", [1, 2])
def test_stored_folders_resume_and_a_newer_one_is_refused(base, tmp_path, monkeypatch, version):
    monkeypatch.setattr("maskllm.generation.parts.files_fingerprint", lambda name: "the fixture's model")
    folder = shutil.copytree(FIXTURES / f"generated-v{version}", tmp_path / "text")
    before = records(folder)
    assert generate(base, folder, tokens=5).documents == 2
    assert generate(base, folder, tokens=80).documents > 2 and records(folder)[:2] == before
    with pytest.raises(UserError, match="another --dtype"):
        generate(base, folder, dtype="float16")
    (folder / RECORD).write_text((folder / RECORD).read_text().replace('"version": 2', '"version": 3'))
    with pytest.raises(UserError, match="version 3"):
        generate(base, folder)


def test_stored_tokens_are_learned_as_they_were_written():
    documents = list(read_documents(TextOptions(data=(str(FIXTURES / "generated-v2"),))))
    tokenizer = stored_tokenizer()
    written = [each["written"]["reply"] for each in records(FIXTURES / "generated-v2")]
    assert Encoder(tokenizer).texts(documents) == [[*ids, tokenizer.eos_token_id] for ids in written]
    assert written != tokenizer([document.text for document in documents]).input_ids


def test_the_bar_shows_the_last_part_of_a_burst_before_the_next_long_wait(base, tmp_path, capsys):
    shown = []

    def burst(assignment, parts):
        part = next(in_place(assignment, parts))._replace(tokens=150)
        time.sleep(1.1)  # shorter work shows no bar
        yield from [part] * 3
        shown.append(capsys.readouterr().err.rpartition("Generating")[2])
        yield part

    generate(base, tmp_path / "text", write=burst)
    assert "450/600" in shown[0]
