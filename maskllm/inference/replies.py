"""Generating replies to many prompts in batches, with transformers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, StoppingCriteriaList

from maskllm.errors import UserError
from maskllm.io.progress import progress_bar
from maskllm.model.attention import changing_lengths
from maskllm.model.loading import max_positions

# Prompt and reply tokens in one batch. They set the size of the attention cache.
BATCH_TOKENS = {"cpu": 8192, "cuda": 32_768}


class Reply(NamedTuple):
    ids: list[int]  # without the stop token
    text: str
    stopped: bool  # whether the model ended the reply itself, before the limit did


def prompt_ids(
    tokenizer: Any,
    prompt: str | list[dict[str, Any]],
    tools: list[Any] | None = None,
    **template_options: Any,
) -> list[int]:
    """The tokens that ask for a reply: in the chat template if there is one, where text is a user's turn."""
    if not tokenizer.chat_template:
        if not isinstance(prompt, str):
            raise UserError(
                f"The prompts are chats, and {tokenizer.name_or_path} has no chat template. Use the "
                "instruction-tuned model, or give plain prompts."
            )
        ids: list[int] = tokenizer(prompt, verbose=False)["input_ids"]
        return ids[:-1] if ids[1:] and ids[-1] == tokenizer.eos_token_id else ids
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    try:
        text = tokenizer.apply_chat_template(
            messages, tools=tools, **template_options | {"add_generation_prompt": True, "tokenize": False}
        )
    except Exception as error:  # a template can raise anything
        raise UserError(
            f"The model's chat template refuses a prompt ({error}). Repair the prompt."
        ) from error
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def stop_tokens(model: Any, tokenizer: Any) -> list[int]:
    """The tokens that end a reply. A chat model often lists its end of turn beside the end of text."""
    listed = model.generation_config.eos_token_id
    found = [*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id]
    return [token for token in dict.fromkeys(found) if token is not None]


def generate_replies(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    *,
    temperature: float = 0.0,
    seed: int = 0,
    may_be_empty: bool = True,
    batch_size: int | None = None,
    progress: bool = True,
) -> list[Reply]:
    """One reply for each prompt, in their order. A temperature of 0 is greedy decoding.

    The model's own generation settings are ignored, since a repetition penalty would hide its loops.
    """
    stops, limit = stop_tokens(model, tokenizer), max_positions(model.config)
    rooms = [min(max_new_tokens, limit - len(ids)) if limit else max_new_tokens for ids in prompts]
    if min(rooms, default=1) < 1:
        raise UserError(f"A prompt fills all of the model's {limit:,} positions. Shorten it.")
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
    settings = GenerationConfig(eos_token_id=stops or None, pad_token_id=[*stops, 0][0], **sampling)
    tokens = BATCH_TOKENS.get(model.device.type, BATCH_TOKENS["cuda"])
    waiting = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    replies: dict[int, Reply] = {}
    bar: Any = progress_bar(total=len(prompts), desc="Generating", unit="reply", disable=not progress)
    with bar, changing_lengths(), _generating(model, settings, seed):
        while waiting:
            room = rooms[waiting[0]]
            size = batch_size or max(1, tokens // (len(prompts[waiting[0]]) + room))
            # A batch stops when its longest prompt runs out of positions, so that one goes with its equals.
            batch = [index for index in waiting[:size] if rooms[index] == room]
            del waiting[: len(batch)]
            written = _continue(model, [prompts[n] for n in batch], room, stops, may_be_empty)
            for index, ids in zip(batch, written, strict=True):
                end = next((place for place, token in enumerate(ids) if token in stops), len(ids))
                text = tokenizer.decode(ids[:end], skip_special_tokens=True)
                replies[index] = Reply(ids[:end], text, end < len(ids))
            bar.update(len(batch))
    return [replies[index] for index in range(len(prompts))]


def _continue(
    model: Any, prompts: list[Sequence[int]], new_tokens: int, stops: list[int], may_be_empty: bool = True
) -> list[list[int]]:
    """transformers computes ended rows to the last, so once half have ended the rest go on as a new batch."""
    rows = [torch.tensor(ids) for ids in prompts]
    ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left").to(model.device)
    ends = torch.tensor(stops, device=model.device)

    def half_ended(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
        return (torch.isin(tokens[:, -1], ends).float().mean() >= 0.5).expand(len(tokens))

    output = model.generate(
        ids.clamp(min=0),
        attention_mask=(ids >= 0).long(),
        max_new_tokens=new_tokens,
        min_new_tokens=None if may_be_empty else 1,
        stopping_criteria=StoppingCriteriaList([half_ended]),
        use_cache=True,
    )
    replies: list[list[int]] = output[:, ids.shape[1] :].tolist()
    unfinished = [index for index, reply in enumerate(replies) if reply[-1] not in stops]
    if unfinished and (left := new_tokens - len(replies[0])):
        rests = _continue(model, [[*prompts[n], *replies[n]] for n in unfinished], left, stops)
        for index, rest in zip(unfinished, rests, strict=True):
            replies[index] += rest
    return replies


@contextmanager
def _generating(model: Any, settings: GenerationConfig, seed: int) -> Iterator[None]:
    """Afterwards the model has its own settings and mode again, and torch its random state."""
    own, training = model.generation_config, model.training
    gpus = [model.device] if model.device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        model.eval().generation_config = settings
        try:
            yield
        finally:
            model.train(training).generation_config = own
