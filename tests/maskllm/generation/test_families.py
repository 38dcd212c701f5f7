"""Each family's template through generating, learning and judging, with a model that knows two chats."""

import json

import pytest
import torch

from maskllm.config.data import TextOptions
from maskllm.config.generate import GenerationOptions
from maskllm.data import IGNORED, Encoder, read_documents
from maskllm.generation.parts import Generation
from maskllm.inference.turns import is_chat_model
from maskllm.io.generated import RECORD
from maskllm.io.storage import Location
from support.cli import run_json
from support.data import jsonl
from support.models import tiny_model
from support.templates import ANSWER, ARGUMENTS, FAMILIES, QUESTION, THOUGHT, TOOLS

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


def save_by_heart(folder, tokenizer, chats, **changes):
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "initializer_range": 0.1}
    model = tiny_model(**sizes, **changes).requires_grad_(True)
    rows = [torch.tensor([prompt + reply]) for prompt, reply in chats]
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(300):
        outputs = [model(row, labels=row) for row in rows]
        chances = (
            x.logits[0, :-1].softmax(-1).gather(1, row.T[1:]) for x, row in zip(outputs, rows, strict=True)
        )
        if all(
            chance[len(prompt) - 1 :].min() > 0.8 for chance, (prompt, _) in zip(chances, chats, strict=True)
        ):
            break
        sum(output.loss for output in outputs).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.lm_head.weight.data *= 20  # so that sampling gives the same
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def learned(folder, tokenizer, chat=True):
    """The tokens of each record that are read, and those that are scored."""
    pairs = map(Encoder(tokenizer, chat).labelled, read_documents(TextOptions(data=(str(folder),))))
    return {(tuple(ids), tuple(n for n in labels if n != IGNORED)) for ids, labels in pairs}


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

    turns = [record["messages"][-1] for record in generate(model, tmp_path / "text", None, prompts=prompts)]
    said, *called = sorted(turns, key=lambda turn: "tool_calls" in turn)
    assert (said["content"].strip(), said.get("reasoning", "")) == (
        ANSWER,
        THOUGHT * (THOUGHT in family.answers),
    )
    assert [turn["tool_calls"] for turn in called] == [[CALL]] * bool(family.calls)
    assert learned(tmp_path / "text", tokenizer) == {
        ((*prompt, *reply), tuple(reply)) for prompt, reply in chats
    }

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
