"""Make the demo's toy task: a log of support requests, and a dense model that is tuned to route them.

python scripts/demo_task.py FOLDER
"""

import itertools
import json
import random
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from maskllm.io.files import atomic_folder
from maskllm.io.progress import progress_bar

BASE = "HuggingFaceTB/SmolLM2-135M"
# The shortest that works, since every token costs time on a CPU.
TEMPLATE = (
    "{% for turn in messages %}"
    "{{ turn.content }}{{ eos_token if turn.role == 'assistant' else '\\n' }}"
    "{% endfor %}"
)
OPENINGS = ["", "Hi, ", "Hello, ", "Help, ", "Sorry, ", "Well, "]
THINGS = ["lamp", "phone", "chair", "kettle", "bike", "watch", "desk", "camera", "jacket", "printer"]
THINGS += ["radio", "sofa", "oven", "laptop", "clock"]
REQUESTS = {
    "payment": [
        "I paid twice for the {}",
        "the {} bill is wrong",
        "you overcharged my {}",
        "send the {} invoice",
    ],
    "delivery": ["where is my {}?", "the {} never came", "my {} is late", "track the {} for me"],
    "repair": ["my {} is broken", "the {} stopped working", "can you fix my {}?", "the {} has a crack"],
    "order": ["how much is a {}?", "I want a new {}", "is the {} in stock?", "any deal on a {}?"],
    "returns": ["take this {} back", "I regret the {}", "can I return the {}?", "refund my {}, please"],
}
STEPS, BATCH, RATE = 30, 16, 2e-4


def chats() -> list[list[dict[str, str]]]:
    found = [
        [{"role": "user", "content": opening + text.format(thing)}, {"role": "assistant", "content": team}]
        for team, texts in REQUESTS.items()
        for opening, text, thing in itertools.product(OPENINGS, texts, THINGS)
    ]
    random.Random(0).shuffle(found)
    return found


def tune(model: Any, tokenizer: Any, examples: list[list[dict[str, str]]]) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0, fused=True)
    for step in progress_bar(range(STEPS), desc="Tuning the dense model", unit="step"):
        texts = tokenizer.apply_chat_template(examples[step * BATCH :][:BATCH], tokenize=False)
        batch = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
        # Each chat ends in two tokens that are learned: its team, and the end of the turn.
        logits = model(**batch, logits_to_keep=3, use_cache=False).logits[:, :-1]
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch.input_ids[:, -2:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.param_groups[0]["lr"] = RATE * min((step + 1) / 4, 1 - step / STEPS)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    tokenizer, log = AutoTokenizer.from_pretrained(BASE), chats()
    tokenizer.chat_template, tokenizer.pad_token = TEMPLATE, tokenizer.eos_token
    tune(model := AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32), tokenizer, log)
    with atomic_folder(Path(sys.argv[1])) as folder:
        model.save_pretrained(folder / "dense")
        tokenizer.save_pretrained(folder / "dense")
        (folder / "log.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in log))
