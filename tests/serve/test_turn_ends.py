"""A reply ends where `eval` ends it, also where the model's files name no end of turn."""

import pytest
import torch
from fastapi.testclient import TestClient
from transformers import AutoModelForCausalLM

import maskllm
from support.cli import run_json
from support.data import jsonl
from support.serving import keyless_app
from support.templates import ANSWER, FAMILIES, QUESTION, Family, save_by_heart, template_of

ASKED = [{"role": "user", "content": QUESTION}]
IN_WORDS = Family(template_of("User: @TEXT\n", "Bot:@TEXT<END>\n", "Bot:"), "<s>", f"{ANSWER}<END>")


def running_on(folder, family):
    tokenizer = family.tokenizer()
    prompt = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, tokenize=False)
    ids, reply = tokenizer([prompt, f"{family.answers} And so on."]).input_ids
    return save_by_heart(folder, tokenizer, [(ids[:1], ids[1:] + reply)]), tokenizer, ids


@pytest.mark.parametrize("family", [FAMILIES["llama3"], IN_WORDS], ids=["token", "words"])
def test_the_server_ends_a_turn_where_eval_does(family, tmp_path):
    model, *_ = running_on(tmp_path / "model", family)
    prompts = jsonl(tmp_path / "a.jsonl", [{"messages": [*ASKED, {"role": "assistant", "content": ANSWER}]}])
    (judged,) = run_json("eval", "--model", model, "--prompts", prompts, "--reply-tokens", 30)["results"]
    assert (judged["exact_match"], judged["stop_rate"]) == (1, 1)
    with keyless_app(model, allow_no_key=True) as app, TestClient(app) as client:
        body = {"messages": ASKED, "temperature": 0, "max_tokens": 30}
        (choice,) = client.post("/v1/chat/completions", json=body).json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (ANSWER, "stop")


def test_an_export_names_its_end_of_turn_for_other_servers(tmp_path):
    folder, tokenizer, ids = running_on(tmp_path / "model", family := FAMILIES["llama3"])
    model = AutoModelForCausalLM.from_pretrained(folder)
    maskllm.export(
        model, tokenizer, maskllm.prune(model, method="magnitude", pattern="7:8"), tmp_path / "out"
    )
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert (
        tokenizer.decode(stock.generate(torch.tensor([ids]), max_new_tokens=30)[0, len(ids) :])
        == family.answers
    )
