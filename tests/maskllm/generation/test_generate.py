import json
import math
import shutil
import sys
import time
from collections import Counter
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from maskllm.config.data import TextOptions
from maskllm.config.generate import GenerationOptions
from maskllm.data import read_documents
from maskllm.errors import UserError
from maskllm.generation.parts import Generation, in_place
from maskllm.inference.engines import engines_per_gpu, open_engine, require_room
from maskllm.inference.replies import Decoding, Prompt
from maskllm.io import lease
from maskllm.io.generated import RECORD
from maskllm.io.storage import Location
from support.cli import run_cli, run_json
from support.data import contents, jsonl
from support.models import tiny_model, tiny_tokenizer
from support.runs import maskllm, started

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


def samples(model, engine, split=1):
    options = GenerationOptions(model=model, engine=engine, device="cpu", tensor_parallel=int(split))
    with closing(open_engine(options, 64)) as opened:
        assert engine != "vllm" or len(opened.llm.collective_rpc(id)) == options.tensor_parallel

        def sample(count, limit, seed, temperature=1.0):
            replies = opened([Prompt(ids=[1])] * count, limit, Decoding(temperature, seed, fewest=1))
            return [reply.ids for reply in replies]

        return [sample(1000, 2, 0), *(sample(8, 8, seed) for seed in (1, 1, 2)), sample(4, 4, 0, 0.0)]


# The second engine shows that the first has let go of what it held.
SAMPLE = f"""
import json, runpy, sys
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
samples = runpy.run_path({__file__!r})["samples"]
json.dump([samples(sys.argv[1], "vllm", split) for split in (1, 2)], open(sys.argv[2], "w"))
"""


@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_samples_are_seeded_and_follow_stock_transformers_distribution(base, tmp_path, engine):
    if engine == "vllm":  # in a process of its own, since it changes torch's settings
        if not find_spec("vllm"):
            pytest.skip("needs vLLM")
        with started([sys.executable, "-c", SAMPLE, base, tmp_path / "ids.json"]) as sampling:
            sampling.wait()
        found = json.loads((tmp_path / "ids.json").read_text())
    else:
        found = [samples(base, engine)]
    for each in found:
        require_stock_samples(base, *each)


def require_stock_samples(base, many, first, again, other, greedy):
    assert first == again != other

    model, ids = AutoModelForCausalLM.from_pretrained(base), torch.tensor([[1]])
    assert greedy == model.generate(ids, do_sample=False, max_new_tokens=4)[:, 1:].tolist() * 4
    counts = Counter(ids[0] for ids in many if ids)
    expected = model(ids).logits[0, -1].softmax(-1)
    for share, token in zip(*expected.detach().topk(5), strict=True):
        assert counts[int(token)] / 1000 == pytest.approx(share.item(), abs=4 * math.sqrt(share / 1000))


@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_a_model_that_would_end_at_its_start_token_still_writes(tmp_path, engine):
    if engine == "vllm" and not find_spec("vllm"):
        pytest.skip("needs vLLM")
    tokenizer, model, start = tiny_tokenizer(), tiny_model(head_dim=32), torch.tensor([[1]])
    assert tokenizer.bos_token_id == 1
    hidden = model.model(start).last_hidden_state[0, 0]
    model.lm_head.weight[tokenizer.eos_token_id] = 30 * hidden / hidden.square().sum()
    assert model(start).logits[0, 0].softmax(-1)[tokenizer.eos_token_id] > 0.999999
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    flags = ["--model", tmp_path / "model", "--engine", engine, "--device", "cpu", "--seq-len", "16"]
    with maskllm("generate", *flags, "--max-tokens", "320", "--out", tmp_path / "text") as generating:
        generating.wait()
    done = json.loads((tmp_path / "text" / RECORD).read_text())
    assert {documents for documents, *_ in done["parts"]} == {done["documents_per_part"]} == {10}


@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
def test_a_model_that_is_larger_than_one_gpu_must_be_split_by_vllm(tmp_path):
    LlamaConfig(num_key_value_heads=8).save_pretrained(tmp_path)  # 11.1 GiB
    require_room(GenerationOptions(model=str(tmp_path), tensor_parallel=4), 4 << 30)
    # vLLM cuts the eight key/value heads into equal parts, so 6 GPUs count as 2.
    for options in ({}, {"tensor_parallel": 6}, {"tensor_parallel": 4, "engine": "transformers"}):
        with pytest.raises(UserError, match="Use vLLM with --tensor-parallel 4"):
            require_room(GenerationOptions(model=str(tmp_path), **options), 4 << 30)


@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
@pytest.mark.parametrize(
    ("shape", "gibs", "options", "engines"),
    [
        ((576, 1536, 30, 9, 3), 79, {}, 4),  # SmolLM2-135M
        ((576, 1536, 30, 9, 3), 23, {}, 1),
        ((576, 1536, 30, 9, 3), 79, {"engine": "transformers"}, 1),
        ((576, 1536, 30, 9, 3), 79, {"tensor_parallel": 3}, 1),
        ((960, 2560, 32, 15, 5), 79, {}, 2),  # SmolLM2-360M
        ((2048, 8192, 24, 32, 32), 79, {}, 1),  # SmolLM2-1.7B, whose full batch is larger than the GPU
    ],
)
def test_only_engines_with_room_for_full_batches_share_a_gpu(tmp_path, shape, gibs, options, engines):
    names = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
    )
    LlamaConfig(**dict(zip(names, shape, strict=True))).save_pretrained(tmp_path)
    assert engines_per_gpu(GenerationOptions(model=str(tmp_path), **options), gibs << 30) == engines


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


@pytest.mark.parametrize("version", [1])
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
