"""Small published models, downloaded by name."""

import gzip
import json
from itertools import islice

import pytest
import torch

from maskllm.masks import Mask
from maskllm.model.layers import prunable_layers
from maskllm.model.patterns import Pattern
from support.cli import run_cli, run_json
from support.models import download

pytestmark = pytest.mark.slow

GPT2, INSTRUCT = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGES = 8


def test_lambada_agrees_with_lm_evaluation_harness(shared, tmp_path):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model, tokenizer = download(GPT2)
    with gzip.open(shared / "data" / "lambada_test.jsonl.gz", "rt", encoding="utf-8") as file:
        lines = list(islice(file, PASSAGES))
    (data := tmp_path / "lambada.jsonl").write_text("".join(lines), encoding="utf-8")
    # The harness's own lambada_openai task, pointed at these lines.
    task = lm_eval.tasks.__path__[0] + "/lambada/lambada_openai.yaml"
    local = {"include": task, "task": "local", "tag": [], "dataset_path": "json", "dataset_name": None}
    local["dataset_kwargs"] = {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "cache")}
    (tmp_path / "local.yaml").write_text(json.dumps(local))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
        theirs = lm_eval.simple_evaluate(
            HFLM(model, tokenizer=tokenizer, batch_size=8),
            tasks=["local"],
            task_manager=TaskManager(include_path=str(tmp_path), include_defaults=False),
            bootstrap_iters=0,
        )["results"]["local"]
    ours = run_json("eval", "--model", GPT2, "--task", "lambada", "--data", data)
    assert 0 < ours["accuracy"] == theirs["acc,none"] <= ours["last_token_accuracy"]
    # The harness's perplexity is for a word, and ours for a token.
    assert ours["perplexity"] ** (ours["tokens"] / PASSAGES) == pytest.approx(theirs["perplexity,none"], 1e-3)


def test_a_pruned_instruct_model_is_judged_on_its_answers(tmp_path):
    model, tokenizer = download(INSTRUCT)
    turns = [("What is the capital of France?", "The capital of France is Paris."), ("Say hi.", "Hi there!")]
    chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in turns]
    (data := tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": c}) + "\n" for c in chats))
    total = tokens = 0
    for chat in chats:
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        answer = tokenizer(chat[1]["content"] + "<|im_end|>").input_ids
        with torch.no_grad():
            loss = model(
                torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])
            ).loss
        total, tokens = total + loss.item() * len(answer), tokens + len(answer)
    mask = Mask(Pattern(2, 4), "magnitude", INSTRUCT)
    for layer in prunable_layers(model)[:7]:
        mask.add(layer, mask.pattern.top(layer.weight.abs()))
    mask.save(tmp_path / "mask.safetensors")

    flags = ("--mask", tmp_path, "--reference", INSTRUCT, "--dtype", "float32", "--threshold", "kl=0.01")
    code, out, err = run_cli("eval", "--model", INSTRUCT, "--data", data, *flags, "--json")
    assert code == 1, err
    found = json.loads(out)
    assert (found["tokens"], found["scored"], found["bos"]) == (tokens, "the answers", "as the chat template")
    assert found["reference"]["loss"] == pytest.approx(total / tokens, rel=1e-4)
    assert found["loss"] > found["reference"]["loss"]
    assert found["kl"] > 0.01


def test_a_model_that_loops_fails_the_thresholds_that_the_dense_model_meets(tmp_path):
    gate = ("loop_rate=0.2", "stop_rate=0.7", "kl=0.5")
    (prompts := tmp_path / "prompts.txt").write_text("What is the capital of France?\nSay hi.\n")
    mask = Mask(Pattern(2, 4), "magnitude", INSTRUCT)
    for layer in prunable_layers(download(INSTRUCT)[0]):
        if "up_proj" in layer.name or "gate_proj" in layer.name:
            mask.add(layer, mask.pattern.top(layer.weight.abs()))
    mask.save(tmp_path / "mask.safetensors")

    flags = ("--reference", INSTRUCT, "--prompts", prompts, "--reply-tokens", 48, "--threshold", *gate)
    code, out, err = run_cli("eval", "--model", INSTRUCT, "--mask", tmp_path, *flags, "--json")
    assert code == 1, err
    found = json.loads(out)
    dense, sparse = found["reference"], found["results"][0]
    assert (dense["loop_rate"], dense["stop_rate"], sparse["stop_rate"]) == (0, 1, 0)
    assert "The capital of France is Paris." in [pair["reply"] for pair in dense["replies"]]
    assert all(str(tmp_path) in failure for failure in found["failures"])
    assert any("loop_rate" in failure for failure in found["failures"])
