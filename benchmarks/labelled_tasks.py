"""What the task benchmarks share: labelled chats, tuning on them, and answering.

A task is a JSONL file, plain or gzipped. Each line has `messages`: a user's turn and the expected answer.
"""

import json
import math
from contextlib import closing, suppress
from pathlib import Path

import torch
import transformers
from shapes import DEVICE
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm
from xopen import xopen

from maskllm.config.engine import EngineOptions
from maskllm.data import IGNORED
from maskllm.inference.engines import open_engine
from maskllm.inference.replies import Prompt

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


def is_worked(chats):
    return "####" in chats[0][-1]["content"]


def padded(pairs, most):
    """A batch in parts of like lengths and of `most` tokens, which spares padding and memory."""
    pairs = sorted(pairs, key=lambda pair: -sum(map(len, pair)))
    while pairs:
        rows = max(1, most // sum(map(len, pairs[0])))
        part, pairs = pairs[:rows], pairs[rows:]
        ids = pad_sequence([torch.tensor(ask + answer) for ask, answer in part], True)
        labels = pad_sequence([torch.tensor([IGNORED] * len(ask) + x) for ask, x in part], True, IGNORED)
        yield ids.to(DEVICE), labels.to(DEVICE)


def tuned(source, chats, folder, epochs):
    """The folder of `source` after fine-tuning all its weights on the answers. An earlier call's is kept."""
    if folder.exists():
        return str(folder)
    torch.manual_seed(0)
    model, tokenizer = load(source, torch.float32)
    examples = list(zip(prompt_ids(tokenizer, chats), answer_ids(tokenizer, chats), strict=True))
    large = model.num_parameters() > 1e9
    rate, size = 3e-5 if large else 2e-4, 32 if is_worked(chats) else 64
    batches = [x.tolist() for _ in range(math.ceil(epochs)) for x in torch.randperm(len(chats)).split(size)]
    del batches[math.ceil(len(batches) * epochs / math.ceil(epochs)) :]
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARM_UP_STEPS, 1 - step / len(batches))
    )
    for batch in tqdm(batches, desc=f"Tuning {source}", mininterval=10):
        pairs = [examples[index] for index in batch]
        count = sum(len(answer) for _, answer in pairs)
        for ids, labels in padded(pairs, 4096 if large else 16_384):
            with torch.autocast(DEVICE.type, torch.bfloat16, GPU):
                loss = model(ids, labels=labels, use_cache=False, num_items_in_batch=count).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    unfinished = folder.with_suffix(".unfinished")
    model.bfloat16().save_pretrained(unfinished)
    tokenizer.save_pretrained(unfinished)
    return str(unfinished.rename(folder))


def reply_limit(tokenizer, chats):
    """Room for the longest expected answer."""
    return max(map(len, answer_ids(tokenizer, chats))) + 8


def served_replies(folder, chats, fp8=False):
    """Greedy, from vLLM, which long replies need. With `fp8` it rounds the model itself."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompts, limit = prompt_ids(tokenizer, chats), reply_limit(tokenizer, chats)
    options, context = EngineOptions(model=str(folder), engine="vllm"), max(map(len, prompts)) + limit
    with closing(open_engine(options, context, len(prompts), fp8)) as engine:
        return [reply.text for reply in engine([Prompt(ids=ids) for ids in prompts], limit)]


def replies(model, tokenizer, chats):
    """Greedy, from a plain transformers loop."""
    limit, found = reply_limit(tokenizer, chats), []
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
