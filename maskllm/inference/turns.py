"""Where a turn ends, and whether a model takes turns at all. A chat template shows both when it is run."""

import logging
from contextlib import suppress
from typing import Any

import torch
from transformers import GenerationConfig

from maskllm.config.common import ModelOptions
from maskllm.data import Document
from maskllm.data.text.documents import Broken
from maskllm.data.tokens.chat import before_mark, render_chat, render_prompt
from maskllm.model import loading
from maskllm.model.attributes import holding

log = logging.getLogger(__name__)

QUESTION, ANSWER = "What is the capital of France?", "The capital of France is Paris."
_ASKED = [{"role": "user", "content": QUESTION}]
_SHORTEST_MARK = 3  # characters; a shorter one would be found inside turns
_LAST_WORDS = "Is there anything else that I can help you with?"
_FAINT_CHANCE, _FAIR_CHANCE = 0.01, 0.2
_TRIED_TOKENS = 24


def as_written(tokenizer: Any, tools: list[Any] | None = None, **message: Any) -> str:
    """What the model would write to give this answer, with the end of its turn. Empty if it has no way."""
    with suppress(Broken):
        turns = [*_ASKED, {"role": "assistant", **message}]
        chat = render_chat(tokenizer, Document("", messages=turns, tools=tools))
        start, stop, _ = chat.answers[-1]
        return chat.text[before_mark(chat.text, start) : stop]
    return ""


def around_question(tokenizer: Any) -> tuple[str, str]:
    """What stands before the user's words, and from them to the reply."""
    with suppress(Broken):
        before, _, after = render_prompt(tokenizer, _ASKED).partition(QUESTION)
        return before, after
    return "", ""


def turn_end(tokenizer: Any, role: str = "assistant") -> str:
    """The token with which the template ends a turn or, if it uses none, its plain words."""
    after = around_question(tokenizer)[1]
    if role == "assistant":
        after = as_written(tokenizer, content=ANSWER).partition(ANSWER)[2]
    added = tokenizer.added_tokens_decoder
    tokens = [added[n] for n in tokenizer(after, add_special_tokens=False)["input_ids"] if n in added]
    if tokens := [token for token in tokens if token.special] or [x for x in tokens if x.content.strip()]:
        return str(tokens[0].content)
    words = after.strip().partition("\n")[0]
    return words if len(words) >= _SHORTEST_MARK else ""


def end_settings(options: ModelOptions) -> list[Any]:
    """The configs that can name a stop token. A model need not have a generation config."""
    found: list[Any] = [loading.load_config(options).get_text_config()]
    with suppress(OSError):
        found.insert(0, GenerationConfig.from_pretrained(loading.model_source(options.model)))
    return found


def stop_tokens(tokenizer: Any, settings: list[Any], role: str = "assistant") -> list[int]:
    """The tokens that end a turn: those that the model's files name, and the chat template's own."""
    own = tokenizer.get_added_vocab().get(turn_end(tokenizer, role))
    return list(dict.fromkeys(declared_stops(tokenizer, settings) + [own] * (own is not None)))


def declared_stops(tokenizer: Any, settings: list[Any]) -> list[int]:
    """Those at which `vllm serve` stops. A chat model often lists its end of turn beside the end of text."""
    listed = [getattr(source, "eos_token_id", None) for source in (*settings, tokenizer)]
    return [token for ids in listed for token in ([ids] if isinstance(ids, int) else ids or [])]


def declare_turn_end(model: Any, tokenizer: Any) -> None:
    """Name the end of turn in the generation config of a model that writes it, so that any server stops."""
    settings, end = [model.generation_config], tokenizer.get_added_vocab().get(turn_end(tokenizer))
    with suppress(IndexError):  # the model has no place for the sample chat
        if end not in (None, *declared_stops(tokenizer, settings)) and _ends_turns(model, tokenizer, end):
            model.generation_config.eos_token_id = stop_tokens(tokenizer, settings)


def is_chat_model(options: ModelOptions, tokenizer: Any) -> bool:
    """A base model may ship a template too. Only a chat model lists an end of turn beside its end of text."""
    if not tokenizer.chat_template:
        return False
    end, settings = tokenizer.get_added_vocab().get(turn_end(tokenizer)), end_settings(options)
    if end is None or {end} < set(declared_stops(None, settings)):
        return True
    # Fine-tuning can leave the base model's files as they were, so only the weights can tell.
    if end not in declared_stops(tokenizer, settings):
        chats = _ends_turns(loading.load_model(options), tokenizer, end)
    else:  # a quantised model may not run on the CPU
        is_quantised = hasattr(loading.load_config(options), "quantization_config")
        chats = is_quantised or not _runs_on(loading.load_model(options), tokenizer, end)
    if not chats:
        log.info("%s never ends a turn of its chat template, so it is taken for a base model.", options.model)
    return chats


def _ends_turns(model: Any, tokenizer: Any, end: int) -> bool:
    """Whether it might write `end` in a sample chat, or does write it after a question of its own."""
    ids = _sample_chat(tokenizer, ANSWER)
    opening = max(1, len(tokenizer.tokenize(around_question(tokenizer)[0])))
    might = _chances(model, ids)[opening:, end : end + 1].sum() >= _FAINT_CHANCE
    return bool(might) or _writes(model, ids[:opening], end)


def _runs_on(model: Any, tokenizer: Any, end: int) -> bool:
    """Whether it follows a sample answer, and yet writes on after its last words.

    A base model knows its end of text as well, so a faint chance of that shows nothing.
    """
    ids, answer = _sample_chat(tokenizer, f"{ANSWER} {_LAST_WORDS}"), _sample_chat(tokenizer, ANSWER)
    chances, place = _chances(model, ids), len(answer) - 2  # of the answer's last word
    follows = chances[place - 1, ids[place]] >= _FAIR_CHANCE
    return bool(follows and chances[-1, end] < _FAIR_CHANCE) and not _writes(model, ids, end)


def _sample_chat(tokenizer: Any, answer: str) -> list[int]:
    before = as_written(tokenizer, content=ANSWER).partition(ANSWER)[0]
    text = QUESTION.join(around_question(tokenizer)) + before + answer
    return list(tokenizer.encode(text, add_special_tokens=False))


@torch.no_grad()
def _chances(model: Any, ids: list[int]) -> Any:
    return model(torch.tensor([ids], device=model.device)).logits[0].float().softmax(-1)


def _writes(model: Any, ids: list[int], end: int) -> bool:
    start = torch.tensor([ids], device=model.device)
    settings = GenerationConfig(max_new_tokens=_TRIED_TOKENS, eos_token_id=end, pad_token_id=end)
    with holding(model, "generation_config", settings):
        return bool(model.generate(start, attention_mask=torch.ones_like(start))[0, -1] == end)
