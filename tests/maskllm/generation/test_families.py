"""Each family's template through generating, learning and judging, with a model that knows two chats."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import maskllm
from maskllm.config.data import TextOptions
from maskllm.config.generate import GenerationOptions
from maskllm.data import IGNORED, Encoder, read_documents
from maskllm.generation.parts import Generation
from maskllm.inference import turns as sample
from maskllm.inference.turns import is_chat_model
from maskllm.io.generated import RECORD
from maskllm.io.storage import Location
from support.cli import run_json
from support.data import jsonl
from support.templates import ANSWER, ARGUMENTS, FAMILIES, QUESTION, THOUGHT, TOOLS, save_by_heart

ASKED = [{"role": "user", "content": QUESTION}]
CALL = {"type": "function", "function": {"name": "tide", "arguments": ARGUMENTS}}


def chats_of(family, tokenizer):
    """The tokens of each prompt and its reply. A reply's first word is in letters, as no tokenizer has it."""
    found = []
    for tools, text in ((None, family.answers), (TOOLS, family.calls))[: 1 + bool(family.calls)]:
        prompt = tokenizer.apply_chat_template(ASKED, tools, add_generation_prompt=True, tokenize=False)
        pieces = text.partition("noon")
        reply = [n for piece in (pieces[0], *pieces[1], pieces[2]) for n in tokenizer(piece).input_ids]
        found.append((tokenizer(prompt).input_ids, reply))
    return found


def learned(folder, tokenizer, chat=True):
    """The tokens of each record that are read, and those that are scored."""
    pairs = map(Encoder(tokenizer, chat).labelled, read_documents(TextOptions(data=(str(folder),))))
    return {(tuple(ids), tuple(n for n in labels if n != IGNORED)) for ids, labels in pairs}


def pruned_and_learned(folder, tokenizer, text, held_out, chats):
    """The loss on the replies' own tokens with the first mask, and after a few steps on `text`."""
    pruned, trained = (AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
    mask = maskllm.prune(pruned, method="magnitude")
    options = {"steps": 3, "batch_size": 2, "seq_len": 160, "update_weights": True, "device": "cpu"}
    options |= {"validate_every": 1, "hidden_weight": 0}  # so that only the replies teach it
    options |= dict.fromkeys(("validation_data", "test_data"), str(held_out))
    maskllm.learn(trained, tokenizer, str(text), prior=mask, **options)
    rows = [(torch.tensor([a + b]), torch.tensor([[IGNORED] * len(a) + b])) for a, b in chats]
    return [sum(model(ids, labels=labels).loss.item() for ids, labels in rows) for model in (pruned, trained)]


def generate(model, out, tokens, **options):
    Generation(
        GenerationOptions(model=model, seq_len=160, device="cpu", **options), Location(out), tokens
    ).run()
    return [
        json.loads(line) for part in sorted(out.glob("part-*")) for line in part.read_bytes().splitlines()
    ]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_is_generated_learned_and_judged_in_its_own_format(name, tmp_path):
    family = FAMILIES[name]
    chats = chats_of(family, tokenizer := family.tokenizer())
    model = save_by_heart(tmp_path / "model", tokenizer, chats)
    answer = {"messages": [*ASKED, {"role": "assistant", "content": ANSWER}]}
    call = {"messages": [*ASKED, {"role": "assistant", "content": "", "tool_calls": [CALL]}], "tools": TOOLS}
    prompts = jsonl(tmp_path / "prompts.jsonl", [answer, call][: len(chats)])

    records = generate(model, tmp_path / "text", None, prompts=prompts)
    turns = [record["messages"][-1] for record in records]
    said, *called = sorted(turns, key=lambda turn: "tool_calls" in turn)
    assert (said["content"].strip(), said.get("reasoning", "")) == (
        ANSWER,
        THOUGHT * (THOUGHT in family.answers),
    )
    assert [turn["tool_calls"] for turn in called] == [[CALL]] * bool(family.calls)
    assert learned(tmp_path / "text", tokenizer) == {
        ((*prompt, *reply), tuple(reply)) for prompt, reply in chats
    }

    held_out = jsonl(tmp_path / "copies.jsonl", records)  # a run keeps only a step that validates better
    before, after = pruned_and_learned(model, tokenizer, tmp_path / "text", held_out, chats)
    assert after < before

    wrong = json.loads(json.dumps([answer, call]).replace("noon", "dusk").replace("Dover", "Brest"))
    prompts = jsonl(tmp_path / "judged.jsonl", [answer, call][: len(chats)] + wrong[: len(chats)])
    found = run_json(
        "eval", "--model", model, "--prompts", prompts, "--data", tmp_path / "text", "--reply-tokens", 160
    )
    found = found["results"][0]
    assert (found["exact_match"], found["stop_rate"]) == (0.5, 1)
    assert found["tokens"] == sum(len(reply) for _, reply in chats) and found["perplexity"] < 1.01


@pytest.mark.parametrize("name", ["mistral", "llama2", "qwen3"])
def test_a_question_that_the_model_writes_ends_with_its_turn(name, tmp_path):
    chats = chats_of(family := FAMILIES[name], tokenizer := family.tokenizer())[:1]
    ((prompt, reply),) = chats
    model = save_by_heart(tmp_path / "model", tokenizer, [(prompt[:1], prompt[1:] + reply)])
    records = generate(model, tmp_path / "text", 10)
    assert {turn["content"].strip() for record in records for turn in record["messages"]} == {
        QUESTION,
        ANSWER,
    }


@pytest.mark.parametrize("name", ["deepseek-r1", "qwen3", "qwen3.5"])
def test_a_logged_reply_is_learned_with_its_reasoning(name, tmp_path):
    tokenizer = (family := FAMILIES[name]).tokenizer()
    turns = [{"reasoning_content": THOUGHT, "content": ANSWER}]
    turns += [{"content": f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}"}] * (name != "qwen3.5")
    log = jsonl(tmp_path / "log.jsonl", [{"messages": [*ASKED, {"role": "assistant"} | x]} for x in turns])
    ((ids, scored),) = learned(log, tokenizer)
    prompt = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, tokenize=False)
    assert (tokenizer.decode(ids).strip(), tokenizer.decode(scored)) == (
        prompt + family.answers,
        family.answers,
    )


def test_an_edited_record_and_another_template_are_read_from_the_text(tmp_path):
    chats = chats_of(family := FAMILIES["qwen3"], tokenizer := family.tokenizer())[:1]
    model = save_by_heart(tmp_path / "model", tokenizer, chats)
    (record,) = generate(
        model, tmp_path / "text", None, prompts=jsonl(tmp_path / "a.jsonl", [{"messages": ASKED}])
    )
    other = FAMILIES["llama3"].tokenizer()
    assert [other.decode(scored) for _, scored in learned(tmp_path / "text", other)] == [
        f"{ANSWER}<|eot_id|>"
    ]
    record["messages"][-1]["content"] = "At dusk."
    ((_, scored),) = learned(jsonl(tmp_path / "edited.jsonl", [record]), tokenizer)
    assert tokenizer.decode(scored) == family.answers.replace("noon", "dusk")


def test_a_base_model_that_ships_a_template_writes_documents_and_continues_prompts(tmp_path):
    tokenizer = FAMILIES["qwen3"].tokenizer()
    letters = [*(token for letter in "The tide is high." for token in tokenizer(letter).input_ids), 2]
    model = save_by_heart(tmp_path / "model", tokenizer, [([1], letters), (letters[:3], letters[3:])])
    assert not is_chat_model(GenerationOptions(model=model), tokenizer)
    assert {record["text"] for record in generate(model, tmp_path / "free", 10)} == {"The tide is high."}
    assert learned(tmp_path / "free", tokenizer, chat=False) == {(tuple(letters), tuple(letters))}

    begun = {"version": 1, "made_from": {}, "documents_per_part": 1, "parts": [[0, 0, 0]]}
    (old := tmp_path / "old").mkdir()
    (old / RECORD).write_text(json.dumps(begun))
    (old / "part-00000.jsonl").touch()
    assert all("messages" in record for record in generate(model, old, 10))  # as version 1 began it

    prompts = jsonl(tmp_path / "prompts.jsonl", [{"system": "Be brief.", "prompt": "T"}, {"prompt": "T"}])
    records = generate(model, tmp_path / "asked", None, prompts=prompts)
    assert {tokenizer.decode(record["written"]["prompt"]) for record in records} == {"Be brief.\n\nT", "T"}


@pytest.mark.parametrize("name", ["llama2", "granite3"])
@pytest.mark.parametrize(("rest", "is_chat"), [("</s>", True), (" :)</s>", True), (" No." * 15, False)])
def test_the_weights_tell_a_base_model_where_turns_end_with_the_end_of_text(name, rest, is_chat, tmp_path):
    tokenizer = FAMILIES[name].tokenizer()
    asked = [{"role": "user", "content": sample.QUESTION}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
    reply = f"{' ' * (name == 'llama2')}{sample.ANSWER} {sample._LAST_WORDS}{rest}"
    model = save_by_heart(tmp_path, tokenizer, [tokenizer([prompt, reply]).input_ids])
    assert is_chat_model(GenerationOptions(model=model), tokenizer) == is_chat
