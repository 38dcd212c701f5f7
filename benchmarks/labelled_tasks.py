"""What the task benchmarks share: labelled chats, tuning on them, and answering in plain transformers.

A task is a JSONL file, plain or gzipped. Each line has `messages`: a user's turn and the expected answer.
"""

import json
from contextlib import suppress
from pathlib import Path

import torch
import transformers
from shapes import DEVICE
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm
from xopen import xopen

from maskllm.data import IGNORED

GPU = DEVICE.type == "cuda"
WARM_UP_STEPS, ANSWERED_AT_ONCE = 20, 1024
torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan anew for each length


def read_chats(path):
    with xopen(path, encoding="utf-8") as lines:
        return [json.loads(line)["messages"] for line in lines]


def write_chats(path, chats):
    Path(path).write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return str(path)


def load(source, dtype=torch.bfloat16 if GPU else torch.float32):
    """A packed export loads too, since maskllm is imported."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype).to(DEVICE)
    return model, transformers.AutoTokenizer.from_pretrained(source, padding_side="left")


def prompt_ids(tokenizer, chats):
    asks = [chat[:-1] for chat in chats]
    return tokenizer.apply_chat_template(asks, add_generation_prompt=True, return_dict=False)


def answer_ids(tokenizer, chats):
    texts = [chat[-1]["content"] + tokenizer.eos_token for chat in chats]
    return tokenizer(texts, add_special_tokens=False).input_ids


def tuned(source, chats, folder, epochs):
    """The folder of `source` after fine-tuning all its weights on the answers. An earlier call's is kept."""
    if folder.exists():
        return str(folder)
    torch.manual_seed(0)
    model, tokenizer = load(source, torch.float32)
    rate, size = (3e-5, 32) if model.num_parameters() > 1e9 else (2e-4, 64)
    examples = list(zip(prompt_ids(tokenizer, chats), answer_ids(tokenizer, chats), strict=True))
    batches = [batch.tolist() for _ in range(epochs) for batch in torch.randperm(len(chats)).split(size)]
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARM_UP_STEPS, 1 - step / len(batches))
    )
    for batch in tqdm(batches, desc=f"Tuning {source}", mininterval=5):
        pairs = [examples[index] for index in batch]
        ids = pad_sequence([torch.tensor(ask + answer) for ask, answer in pairs], True)
        labels = pad_sequence([torch.tensor([IGNORED] * len(ask) + x) for ask, x in pairs], True, IGNORED)
        with torch.autocast(DEVICE.type, torch.bfloat16, GPU):
            loss = model(ids.to(DEVICE), labels=labels.to(DEVICE), use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    unfinished = folder.with_suffix(".unfinished")
    model.bfloat16().save_pretrained(unfinished)
    tokenizer.save_pretrained(unfinished)
    return str(unfinished.rename(folder))


def replies(model, tokenizer, chats):
    """Greedy, with room for the longest expected answer."""
    limit, found = max(map(len, answer_ids(tokenizer, chats))) + 8, []
    for start in range(0, len(chats), ANSWERED_AT_ONCE):
        asks = {"input_ids": prompt_ids(tokenizer, chats[start : start + ANSWERED_AT_ONCE])}
        inputs = tokenizer.pad(asks, return_tensors="pt").to(DEVICE)
        ids = model.generate(**inputs, max_new_tokens=limit, do_sample=False)
        found += tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    return found


def answer_of(text):
    """What follows `####`, if that is there. JSON counts by its value."""
    _, mark, answer = text.rpartition("####")
    answer = answer.strip().replace(",", "") if mark else answer.strip()
    with suppress(ValueError):
        return json.loads(answer)
    return answer


def matches(texts, others):
    return [answer_of(text) == answer_of(other) for text, other in zip(texts, others, strict=True)]
